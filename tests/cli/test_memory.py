"""Running out of memory, and a killed worker, end in a few lines with keys that the verb has."""

import errno
import os
import re
import resource
import signal

import numpy as np
import pytest
import torch
from helpers import TINY, train_config
from joblib import Parallel, delayed
from torch.utils.data import DataLoader

from flashbev_det.core.errors import UserError, memory_errors
from flashbev_det.data.dataset import FrameDataset, collate
from flashbev_det.parts.build import build_model
from flashbev_det.settings.schema import flatten, keys_of
from flashbev_det.settings.verbs import VERBS

TOO_MUCH = 2**60  # No address space holds this, so the request fails without using any memory.
ALLOCATIONS = [
    lambda: torch.empty(TOO_MUCH, dtype=torch.uint8),
    lambda: np.empty(TOO_MUCH, np.uint8),
    lambda: bytearray(TOO_MUCH),
]
# As torch and the libraries under it word these.
FAILURES = {
    torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has"): "GPU .* 2.00 GiB",
    RuntimeError("CUDA error: out of memory\nCUDA kernel errors might be"): "GPU ran out",
    RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"): "GPU ran out",
    RuntimeError("Triton Error [CUDA]: out of memory"): "GPU ran out",
    OSError(errno.ENOMEM, "Cannot allocate memory"): "machine ran out",
    RuntimeError("unable to allocate shared memory(shm) for file </torch_1_2_0>: No space"): "shm-size",
    RuntimeError(
        "DataLoader worker (pid 7) is killed by signal: Bus error. "
        "It is possible that dataloader's workers are out of shared memory."
    ): "shm-size",
    RuntimeError("DataLoader worker (pid(s) 7, 8) exited unexpectedly"): "worker process was killed",
}


class Calls:
    """A dataset whose one item is what a function returns."""

    def __init__(self, function):
        self.function = function

    def __len__(self):
        return 1

    def __getitem__(self, _):
        return self.function()


def in_a_worker(function, timeout=120):
    return list(DataLoader(Calls(function), num_workers=1, timeout=timeout, multiprocessing_context="fork"))


def die():
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize("allocate", ALLOCATIONS, ids=["torch", "numpy", "python"])
@pytest.mark.parametrize("call", [lambda function: function(), in_a_worker], ids=["here", "worker"])
def test_a_failed_allocation(allocate, call):
    with (
        pytest.raises(UserError, match=r"^the machine ran out.*\nLower data\.batch_size"),
        memory_errors("eval"),
    ):
        call(allocate)


def test_a_killed_data_worker():
    with pytest.raises(UserError, match=r"was killed.*\n.*data\.num_workers=1"), memory_errors("train"):
        # A loader that misses the signal waits out its timeout. With none, it checks every five seconds.
        in_a_worker(die, timeout=0)


def test_a_killed_process_of_generate():
    with pytest.raises(UserError, match=r"was killed.*\n.* workers=1"), memory_errors("generate"):
        Parallel(2)([delayed(signal.raise_signal)(signal.SIGKILL)])


def test_a_worker_without_shared_memory():
    def item():
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))  # Shared memory is a file.
        return torch.zeros(10_000)

    with pytest.raises(UserError, match="--shm-size"), memory_errors("train"):
        in_a_worker(item)


def test_a_padded_batch_without_shared_memory_does_not_hang():
    def limit(_):
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))

    clouds = [torch.zeros(9_000), torch.zeros(10_000)]
    with pytest.raises(UserError, match="--shm-size"), memory_errors("train"):
        list(DataLoader(clouds, 2, num_workers=1, collate_fn=collate, worker_init_fn=limit, timeout=20))


def test_the_command_line_says_so(cli, tiny_run, monkeypatch):
    monkeypatch.setattr(FrameDataset, "__getitem__", lambda *_: die())
    monkeypatch.setattr(torch.utils.data._utils, "MP_STATUS_CHECK_INTERVAL", 0.2)
    with pytest.raises(SystemExit, match=r"^flashbev train: a worker process was killed"):
        cli("train", *tiny_run, "data.num_workers=1")


def test_no_memory_for_the_weights_is_not_blamed_on_a_key(monkeypatch):
    monkeypatch.setattr("flashbev_det.parts.tasks.masks.map_head", lambda *_: ALLOCATIONS[2]())
    with pytest.raises(UserError, match=r"^the machine ran out of memory"), memory_errors("train"):
        build_model(train_config(*TINY)["model"])


@pytest.mark.parametrize("verb", VERBS)
def test_each_message_is_short_and_names_only_keys_of_its_verb(verb):
    keys = set(dict(keys_of(VERBS[verb][0])))
    if verb == "train":
        keys |= {name.rpartition(".")[0] for name, _ in flatten(train_config()["model"], "model.")}
    for error, cause in FAILURES.items():
        with pytest.raises(UserError, match=cause) as ending, memory_errors(verb):
            raise error
        message = str(ending.value)
        named = re.findall(r"\b[a-z]+[._][a-z._]*[a-z]|(?<= )[a-z]+(?==)", message)
        assert set(named) <= keys and 2 <= len(message.splitlines()) <= 4, message


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("out of resource: shared memory, Required: 200000"),
        FileNotFoundError(errno.ENOENT, "No such file", "CUDA out of memory.txt"),
        UserError("the split 'MemoryError: ' does not exist"),
    ],
)
def test_other_errors_pass(error):
    with pytest.raises(type(error)) as raised, memory_errors("train"):
        raise error
    assert raised.value is error
