import multiprocessing
import os
import time

import numpy as np
import pytest
from helpers import edit_table, writable_copy

from flashbev_det.data import cache as caching
from flashbev_det.data import root as opening
from flashbev_det.data.cache import cached_folder
from flashbev_det.data.root import open_dataset
from flashbev_det.errors import UserError


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FLASHBEV_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_later_starts_map_the_cache_until_a_table_changes(world, tmp_path, cache, monkeypatch):
    root = writable_copy(world, tmp_path / "root")
    files, first = set(root.rglob("*")), open_dataset(root, None)
    with monkeypatch.context() as patch:
        patch.delattr(opening, "parse_tables")
        again = open_dataset(root, None)
    assert (
        isinstance(again.annotations.boxes.cuboids.centre.base, np.memmap) and set(root.rglob("*")) == files
    )

    edit_table(root / "v1.0-trainval", "scene", lambda records: records[0].update(name="scene-9999"))
    assert open_dataset(root, None).keyframes.scene[-1] == "scene-9999" != first.keyframes.scene[-1]
    for file in cache.rglob("centre.npy"):
        file.write_bytes(b"")
    with pytest.raises(UserError, match="is damaged: delete it"):
        open_dataset(root, None)


def test_a_cache_that_cannot_be_written_costs_only_time(world, cache, caplog):
    cache.write_text("a file")
    assert len(open_dataset(world, None).keyframes) == 15 and "set FLASHBEV_CACHE" in caplog.text


def test_processes_that_start_together_build_once(tmp_path):
    def build(folder):
        with (tmp_path / "builds").open("a") as builds:
            builds.write("one")
        time.sleep(0.3)
        (folder / "last").write_text("whole")

    def start():
        assert (cached_folder("family", "state", build) / "last").read_text() == "whole"

    ranks = [multiprocessing.get_context("fork").Process(target=start) for _ in range(3)]
    for step in ("start", "join"):
        for rank in ranks:
            getattr(rank, step)()
    assert [rank.exitcode for rank in ranks] == [0, 0, 0] and (tmp_path / "builds").read_text() == "one"


def test_a_process_that_cannot_lock_spares_the_build_of_another(monkeypatch):
    def refuse(path):
        raise PermissionError(path)

    def build(folder):
        (folder / "half").touch()
        monkeypatch.setattr(caching, "FileLock", refuse)
        with pytest.raises(UserError, match="cannot be written"):
            cached_folder("family", "state", build)

    assert (cached_folder("family", "state", build) / "half").exists()


def test_other_states_go_only_when_long_unused():
    old, used = (cached_folder("family", state, lambda _: None) for state in ("old", "used"))
    for folder in (old, used):
        os.utime(folder, (0, 0))
    for state in ("used", "new"):
        cached_folder("family", state, lambda _: None)
    assert (old.exists(), used.exists()) == (False, True)


def test_an_interrupted_build_is_never_used():
    def stop_halfway(folder):
        (folder / "half").touch()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cached_folder("family", "state", stop_halfway)
    folder = cached_folder("family", "state", lambda folder: (folder / "whole").touch())
    assert [file.name for file in folder.iterdir()] == ["whole"]
