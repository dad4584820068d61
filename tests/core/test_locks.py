import multiprocessing
import os
import socket

import pytest
from faults import die, run_until_killed, without_flock

from flashbev_det.core import locks
from flashbev_det.core.locks import Held, locked

FILE_SYSTEMS = [None, "ENOSYS", "ENOLCK", "EOPNOTSUPP", "local"]


def move_to_another_node(monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "another-node")


@pytest.mark.parametrize("error", FILE_SYSTEMS)
def test_a_live_holder_keeps_its_lock(tmp_path, monkeypatch, error):
    without_flock(monkeypatch, error)
    monkeypatch.setattr(locks, "_BEAT_SECONDS", 0.02)
    with locked(tmp_path / "lock"):
        move_to_another_node(monkeypatch)
        for _ in range(2):  # A refusal must not release it.
            with pytest.raises(Held), locked(tmp_path / "lock"):
                pass
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("error", FILE_SYSTEMS)
def test_a_killed_holders_lock_is_taken_over_on_another_node(tmp_path, monkeypatch, error):
    def hold():
        with locked(tmp_path / "lock"):
            die()

    without_flock(monkeypatch, error)
    run_until_killed(hold)
    move_to_another_node(monkeypatch)
    monkeypatch.setattr(locks, "_SILENT_SECONDS", 0.2)
    with locked(tmp_path / "lock"):
        assert (tmp_path / "lock").read_text() == "another-node"


def test_a_killed_holders_workers_do_not_keep_its_lock(tmp_path, monkeypatch):
    started, done = (multiprocessing.get_context("fork").Event() for _ in range(2))

    def hold():
        with locked(tmp_path / "lock"):
            if not os.fork():
                started.set()
                done.wait(60)
                die()
            started.wait(60)
            die()

    run_until_killed(hold)
    monkeypatch.delattr(locks, "has_heartbeat")  # On the same node, flock knows at once.
    with locked(tmp_path / "lock"):
        done.set()
    assert not list(tmp_path.iterdir())
