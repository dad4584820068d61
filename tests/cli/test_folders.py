"""A folder has one live command at a time, on any node, and a dead one's lock is in nobody's way."""

import multiprocessing
import os
import signal
import socket
import time

import pytest
from faults import die, run_until_killed

from flashbev_det.cli.folders import LOCK, Folders
from flashbev_det.core import files
from flashbev_det.core.errors import UserError

FORK = multiprocessing.get_context("fork")


def move_to_another_node(monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "another-node")


@pytest.mark.parametrize("elsewhere", [False, True])
def test_a_live_holder_keeps_its_folder(tmp_path, monkeypatch, elsewhere):
    monkeypatch.setattr(files, "_HEARTBEAT_SECONDS", 0.02)
    monkeypatch.setattr(files, "_LEASE_SECONDS", 3600)  # A refusal does not wait for the lease.
    with Folders() as first:
        first.hold(tmp_path)
        if elsewhere:
            move_to_another_node(monkeypatch)
        for _ in range(2):  # A refusal must not release it.
            with Folders() as second, pytest.raises(UserError, match="another run is writing"):
                second.hold(tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("elsewhere", [False, True])
def test_a_killed_holders_folder_is_taken_over_though_its_workers_live(tmp_path, monkeypatch, elsewhere):
    def hold():
        with Folders() as folders:
            folders.hold(tmp_path)
            if not os.fork():
                done.wait(60)
            die()

    done = FORK.Event()
    monkeypatch.setattr(files, "_HEARTBEAT_SECONDS", 0.02)
    monkeypatch.setattr(files, "_LEASE_SECONDS", 0.2 if elsewhere else 3600)
    run_until_killed(hold)
    assert (tmp_path / LOCK).exists()
    if elsewhere:
        move_to_another_node(monkeypatch)
    with Folders() as folders:
        folders.hold(tmp_path)
        done.set()
    assert not list(tmp_path.iterdir())


def test_a_suspended_holder_stops_when_it_wakes_without_its_folder(tmp_path, monkeypatch, capfd):
    def hold():
        with Folders() as folders:
            folders.hold(tmp_path)
            os.kill(os.getpid(), signal.SIGSTOP)
            time.sleep(60)

    monkeypatch.setattr(files, "_HEARTBEAT_SECONDS", 0.02)
    monkeypatch.setattr(files, "_LEASE_SECONDS", 0.2)
    first = FORK.Process(target=hold)
    first.start()
    os.waitpid(first.pid, os.WUNTRACED)
    with Folders() as second:
        second.hold(tmp_path)
        os.kill(first.pid, signal.SIGCONT)
        first.join()
        assert first.exitcode == 1 and (tmp_path / LOCK).exists()
    assert "no longer holds" in capfd.readouterr().err
