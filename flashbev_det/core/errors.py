"""A mistake that a user can mend is a `UserError`, and running out of memory is turned into one.

torch reports most shortages as a plain RuntimeError, and a worker's error arrives as text, so they are
told apart by their messages.
"""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

_SIGNS = {  # The first that matches counts: a worker that lacks shared memory is killed too.
    "shared": r"shared memory ?\(shm\)|out of shared memory|unable to (write to|resize) file </torch_",
    "worker": r"DataLoader worker \(pid.*(is killed by signal|exited unexpectedly)|^TerminatedWorkerError",
    "gpu": r"CUDA.*out of memory|^OutOfMemoryError|CU[A-Z]+_STATUS_\w*ALLOC\w*_FAILED",
    "host": r"MemoryError: |DefaultCPUAllocator|std::bad_alloc|Cannot allocate memory|Insufficient memory",
}

# What uses less memory in each verb: on the device that runs the model, and in its worker processes.
_SMALLER = {
    "train": "Lower data.batch_size, and raise trainer.accumulate_grad_batches to keep a step's samples. "
    "A new camera model can also take a smaller data.image_size, or fewer cells in model.grid.",
    "eval": "Lower data.batch_size.",
    "ablate": "Lower data.batch_size.",
    **dict.fromkeys(("export", "profile"), "Lower batch_size."),
    "bench": "Name fewer or smaller experiments, as in experiments=[paper].",
}
_WORKERS = {
    **dict.fromkeys(("train", "eval", "ablate"), "data.num_workers"),
    **dict.fromkeys(("generate", "check"), "workers"),
}
_ON_THE_CPU = {
    "eval": "trainer.accelerator=cpu",
    **dict.fromkeys(("predict", "ablate", "profile"), "device=cpu"),
}


class UserError(Exception):
    """The input is bad. The command line prints the message, which names the cause, without a traceback."""


def require(condition: object, message: str) -> None:
    """Raise a `UserError` unless `condition` holds."""
    if not condition:
        raise UserError(message)


@contextmanager
def blamed(owner: object) -> Iterator[None]:
    """Put `owner`, such as a file, before the message of a `UserError` that the block raises."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{owner}: {error}") from None


@contextmanager
def memory_errors(verb: str) -> Iterator[None]:
    """Turn a shortage of memory into a `UserError` that says which of the verb's keys to change."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        if (kind := shortage(error)) is None:
            raise
        raise UserError(_message(verb, kind, str(error))) from error


def shortage(error: BaseException | None) -> str | None:
    """Name the entry of `_SIGNS` that describes the error, or else one that led to it."""
    if error is None:
        return None
    if isinstance(error, OSError) and error.errno:  # Its text may hold a user's path.
        kind = "host" if error.errno == errno.ENOMEM else None
    else:
        text = f"{type(error).__name__}: {error}"
        kind = next((kind for kind, sign in _SIGNS.items() if re.search(sign, text)), None)
    return kind or shortage(error.__cause__ or error.__context__)


def _message(verb: str, kind: str, details: str) -> str:
    smaller = _SMALLER.get(verb)
    workers = _WORKERS.get(verb)
    fewer = workers and f"Use fewer workers, as in {workers}=1."
    without = workers == "data.num_workers" and f"{workers}=0 loads the data without workers."
    request = re.search(r"(?:[Tt]ried|Unable) to allocate ([\d.]+ \w+)", details)
    asked = f" when {request[1]} more were needed" if request else ""
    more = "Or give the job more memory." if smaller or fewer else "Give the job more memory."
    lines: dict[str, list[str | Literal[False] | None]] = {
        "gpu": [
            f"the GPU ran out of memory{asked}.",
            smaller,
            "See with nvidia-smi whether another program uses the GPU.",
            verb in _ON_THE_CPU and f"{_ON_THE_CPU[verb]} runs without it.",
        ],
        "host": [f"the machine ran out of memory{asked}.", smaller, fewer, more],
        "shared": [
            "the data workers ran out of shared memory (/dev/shm).",
            "Give a container more, as with docker run --shm-size=16g.",
            without,
        ],
        "worker": [
            "a worker process was killed or crashed, most often because the machine ran out of memory.",
            fewer,
            more,
            without,
        ],
    }
    return "\n".join(line for line in lines[kind] if line)
