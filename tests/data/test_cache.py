import multiprocessing
import os
import time
from dataclasses import make_dataclass

import numpy as np
import pytest
from faults import file_size_limit
from helpers import TINY_VOXELNEXT, edit_table, train_settings, writable_copy

from flashbev_det.core.errors import UserError
from flashbev_det.data import cache as caching
from flashbev_det.data.building import build_dataset
from flashbev_det.data.cache import cached_folder, save_arrays
from flashbev_det.data.tables import root as opening
from flashbev_det.data.tables.root import open_dataset
from flashbev_det.parts.build import build_model


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FLASHBEV_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_later_starts_map_the_cache_until_a_table_changes(world, tmp_path, cache, monkeypatch):
    root = writable_copy(world, tmp_path / "root")
    files, first = set(root.rglob("*")), open_dataset(root, None)
    with monkeypatch.context() as patch:
        patch.setattr(opening, "parse_tables", None)
        again = open_dataset(root, None)
    assert (
        isinstance(again.annotations.boxes.cuboids.centre.base, np.memmap) and set(root.rglob("*")) == files
    )

    edit_table(root / "v1.0-trainval", "scene", lambda records: records[0].update(name="scene-9999"))
    assert open_dataset(root, None).keyframes.scene[-1] == "scene-9999" != first.keyframes.scene[-1]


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


def write_whole(folder):
    (folder / "file").write_text("whole")


@pytest.mark.parametrize("holder", ["slow", "another user"])
def test_a_process_that_gets_no_lock_builds_beside_the_holder(monkeypatch, holder):
    def refuse(path):
        raise PermissionError(path)

    def build(folder):
        write_whole(folder)
        if holder == "another user":
            monkeypatch.setattr(caching, "lease", refuse)
        first.append((cached_folder("family", "state", write_whole) / "file").stat().st_ino)
        assert (folder / "file").exists()

    first = []
    monkeypatch.setattr(caching, "_WAIT_SECONDS", 0.2 if holder == "slow" else 3600)
    file = cached_folder("family", "state", build) / "file"
    assert file.read_text() == "whole" and [file.stat().st_ino] == first  # It may be in use, so it stays.


def flipped(content):
    return content[:-1] + bytes([content[-1] ^ 1])


DAMAGES = {
    "zeroed": lambda file: file.write_bytes(bytes(file.stat().st_size)),
    "truncated": lambda file: file.write_bytes(file.read_bytes()[:-1]),
    "flipped": lambda file: file.write_bytes(flipped(file.read_bytes())),
    "missing": lambda file: file.unlink(),
}


def contents(folder):
    """All but the list of checksums, whose order is the file system's."""
    files = [file for file in folder.rglob("*.*") if file.is_file() and file.suffix != ".json"]
    return {file: file.read_bytes() for file in files}


@pytest.mark.parametrize("damage", DAMAGES)
def test_any_damaged_file_of_the_index_is_rebuilt(world, cache, monkeypatch, damage):
    tables = opening.parse_tables(world / "v1.0-trainval")
    monkeypatch.setattr(opening, "parse_tables", lambda _: tables)
    open_dataset(world, None)
    want = contents(cache)
    assert len(want) > 20
    for file in [*want, *cache.rglob("checksums.json")]:
        times = file.stat()
        DAMAGES[damage](file)
        if file.exists():  # A crash leaves these as they were.
            os.utime(file, ns=(times.st_atime_ns, times.st_mtime_ns))
        open_dataset(world, None)
        assert contents(cache) == want and file.exists()


@pytest.mark.parametrize("damage", DAMAGES)
def test_damaged_objects_for_pasting_are_rebuilt(world, cache, damage):
    settings = train_settings(*TINY_VOXELNEXT, "data.num_workers=0")
    needs = build_model(settings.model, pretrained=False).needs()

    def start():
        build_dataset(open_dataset(world, None), settings.data, needs, "train", augment=True)

    start()
    want = contents(next(cache.glob("objects-*")))
    for file in want:
        DAMAGES[damage](file)
        start()
        assert file.read_bytes() == want[file]


def test_an_array_that_the_disk_cuts_off_is_never_kept(cache):
    table = make_dataclass("Table", [("values", np.ndarray)])(np.zeros(200))
    with file_size_limit(1000), pytest.raises(UserError, match=r"File too large.*set FLASHBEV_CACHE"):
        cached_folder("family", "state", lambda folder: save_arrays(folder, table))
    assert not list(cache.glob("family/*"))


def test_other_states_go_only_when_long_unused():
    old, used = (cached_folder("family", state, lambda _: None) for state in ("old", "used"))
    for folder in (old, used):
        os.utime(folder, (0, 0))
    for state in ("used", "new"):
        cached_folder("family", state, lambda _: None)
    assert (old.exists(), used.exists()) == (False, True)


def test_the_entries_of_a_moved_dataset_go_too_but_nothing_of_the_users():
    moved, recent = (cached_folder(f"index-{root}", "state", lambda _: None) for root in ("moved", "recent"))
    (foreign := moved.parents[1] / "index-cards/2019").mkdir(parents=True)
    for folder in (moved, foreign):
        os.utime(folder, (0, 0))
    cached_folder("index-new", "state", lambda _: None)
    assert (moved.exists(), recent.exists(), foreign.exists()) == (False, True, True)


def test_an_interrupted_build_is_never_used():
    def stop_halfway(folder):
        (folder / "half").touch()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cached_folder("family", "state", stop_halfway)
    folder = cached_folder("family", "state", lambda folder: (folder / "whole").touch())
    assert {file.name for file in folder.iterdir()} == {"whole", "checksums.json"}
