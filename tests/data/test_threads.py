"""A worker with a second core gives the batches and the errors of one without."""

import multiprocessing
import os
import subprocess
import sys
import threading
import time

import cv2
import numpy as np
import pytest
import torch
from helpers import data_settings, needs, writable_copy
from threadpoolctl import threadpool_info, threadpool_limits
from torch.utils.data import DataLoader

from flashbev_det.core.errors import UserError
from flashbev_det.data import threads
from flashbev_det.data.building import build_dataset
from flashbev_det.data.dataset import collate
from flashbev_det.data.loader import NuScenesData, start_worker
from flashbev_det.data.tables.root import open_dataset
from flashbev_ops import BEVGrid


def first_of_a_worker(dataset, collate_fn):
    return next(
        iter(DataLoader(dataset, 2, num_workers=1, collate_fn=collate_fn, multiprocessing_context="fork"))
    )


def cameras_of(root):
    wanted = needs(BEVGrid((-8, 8, 4), (-8, 8, 4), (-1, 1, 1)))
    return build_dataset(open_dataset(root, None), data_settings("data.image_size=[32,64]"), wanted, "val")


@pytest.fixture(autouse=True)
def two_cores(monkeypatch):
    monkeypatch.setattr(threads, "cpu_count", lambda: 2)


def test_calls_overlap_in_a_worker_with_two_cores():
    def meet(_):
        return threads.results_of([threading.Barrier(2, timeout=60).wait] * 2)

    assert sorted(first_of_a_worker([0], meet)) == [0, 1]


def test_there_is_no_thread_without_a_spare_core_or_outside_a_worker(monkeypatch):
    def stays(_):
        return threads.results_of([threading.get_ident]) == [threading.get_ident()]

    assert stays(None)
    monkeypatch.setattr(threads, "cpu_count", lambda: 1)
    assert first_of_a_worker([0], stays)


def test_opencv_has_no_threads_of_its_own_in_a_worker():
    before = cv2.getNumThreads()
    cv2.setNumThreads(4)
    cv2.blur(np.zeros((2000, 2000), np.uint8), (5, 5))  # Starts the parent's threads, which a fork lacks.
    options = {"worker_init_fn": start_worker, "multiprocessing_context": "fork", "timeout": 60}
    counts = list(DataLoader([0], num_workers=1, collate_fn=lambda _: cv2.getNumThreads(), **options))
    cv2.setNumThreads(before)
    assert counts == [1]


def test_numpy_multiplies_on_one_thread_in_a_worker(world):
    def counts(_):
        np.ones((400, 400)) @ np.ones((400, 400))
        return max(each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas")

    wanted = needs(BEVGrid((-8, 8, 4), (-8, 8, 4), (-1, 1, 1)))
    data = NuScenesData(open_dataset(world, None), data_settings("data.num_workers=1"), wanted)
    loader = data.loader([0], training=False)
    loader.collate_fn = counts
    with threadpool_limits(4, "blas"):
        assert list(loader) == [1] and counts(None) == 4


@pytest.mark.skipif(sys.platform != "linux", reason="only there does a worker outlast a SIGTERM")
def test_no_thread_of_a_worker_takes_a_schedulers_sigterm():
    def signalled(_):
        subprocess.run(["sh", "-c", f"kill -TERM {os.getpid()}"], check=True)
        time.sleep(0.05)
        return "alive"

    options = {"worker_init_fn": start_worker, "multiprocessing_context": "fork", "timeout": 60}
    with threadpool_limits(4, "blas"):  # As without OMP_NUM_THREADS, which the tests set.
        assert list(DataLoader(range(3), num_workers=1, collate_fn=signalled, **options)) == ["alive"] * 3


def test_workers_are_forked_and_can_be_ended_whatever_the_default_is(world):
    """From Python 3.14 on it is forkserver, whose workers copy the index and have another parent."""
    wanted = needs(BEVGrid((-8, 8, 4), (-8, 8, 4), (-1, 1, 1)))
    settings = data_settings("data.image_size=[32,64]", "data.num_workers=1")
    data = NuScenesData(open_dataset(world, None), settings, wanted)
    data.val.cannot_be_pickled = lambda: None
    before = multiprocessing.get_start_method()
    multiprocessing.set_start_method("forkserver", force=True)
    try:
        batches = iter(data.val_dataloader())
    finally:
        multiprocessing.set_start_method(before, force=True)
    assert next(batches).samples[0] == 0
    [worker] = batches._workers
    worker.terminate()
    worker.join(60)
    assert worker.exitcode == 0


def test_the_batch_is_the_same(world):
    dataset = cameras_of(world)
    got, want = (
        first_of_a_worker(dataset, collate).frame.cameras,
        collate([dataset[0], dataset[1]]).frame.cameras,
    )
    assert torch.equal(got.images, want.images) and torch.equal(got.image_from_grid, want.image_from_grid)


def test_the_first_bad_image_is_named(world, tmp_path):
    dataset = cameras_of(root := writable_copy(world, tmp_path / "root"))
    files = [root / file.decode() for file in dataset.split.keyframes.image_file[0, 2:]]
    for file in files:
        file.write_bytes(file.read_bytes()[:700])
    with pytest.raises(UserError, match=f"{files[0].name} cannot be read"):
        first_of_a_worker(dataset, collate)
