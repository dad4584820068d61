"""A verb's device is chosen here, and the user is told why a GPU that is there cannot be used."""

import logging
import os
import re
import subprocess
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from flashbev_det.core.errors import UserError, require

log = logging.getLogger(__name__)

# Another thread holds this while it calls CUDA, since its waits for the GPU would spoil a graph's capture.
NOT_CAPTURING = threading.Lock()

_ROOT = Path("/")
_NO_DEVICES = 6  # nvidia-smi's exit code if the driver works, but a scheduler has given us no GPU.


def choose_device(device: str | torch.device | None) -> torch.device:
    """Check the value of `device=`. With auto or None, take a GPU if one works."""
    if device in (None, "auto"):
        return torch.device("cpu" if _falls_back([0], "device") or not torch.cuda.is_available() else "cuda")
    try:
        chosen = torch.device(device)
    except (RuntimeError, TypeError):
        raise UserError(f"device must be auto, cpu or cuda, not {device}") from None
    require(chosen.type in ("cpu", "cuda"), f"device must be auto, cpu or cuda, not {device}")
    if chosen.type == "cuda":
        cause = why_unusable([chosen.index or 0])
        require(not cause, f"device={device}, but {cause}")
        require(
            (chosen.index or 0) < torch.cuda.device_count(), f"device={device}, but torch finds no such GPU"
        )
    return chosen


def choose_accelerator(accelerator: str, strategy: str) -> str:
    """Choose for Lightning, which would take the CPU in silence, or a GPU that then fails."""
    # Asking for a GPU's architecture starts CUDA, after which a forked process cannot use it.
    gpus = [] if "fork" in strategy or "notebook" in strategy else range(torch.cuda.device_count())
    if accelerator in ("gpu", "cuda"):
        cause = why_unusable(gpus)
        require(not cause, f"trainer.accelerator={accelerator}, but {cause}")
    return "cpu" if accelerator == "auto" and _falls_back(gpus, "trainer.accelerator") else accelerator


def allow_tf32(allowed: bool) -> None:
    """Allow or forbid TF32. Without it, both op sets give the same boxes."""
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = allowed


@contextmanager
def cpu_threads(count: int | None) -> Iterator[None]:
    """Let torch compute on so many threads meanwhile, or with None on those that it has."""
    before = torch.get_num_threads()
    if count is None or count == before:
        yield
        return
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def why_unusable(gpus: Sequence[int]) -> str | None:
    """Give the cause and its remedy, or None if one of `gpus` works or the machine has no GPU for us."""
    if torch.cuda.is_available():
        faults = [_architecture_fault(gpu) for gpu in gpus if gpu < torch.cuda.device_count()]
        return faults[0] if faults and all(faults) else None
    if _are_hidden() or not (gpu := _find_gpu()):
        return None
    if torch.version.cuda is None:
        return f"torch {torch.__version__} is built without CUDA, and cannot use {gpu}. Install a CUDA build."
    try:
        torch.cuda.init()  # Unlike `is_available`, it says what is wrong.
        reason = "CUDA is not available"
    except (RuntimeError, AssertionError) as error:
        reason = re.split(r"\. Please |\n", str(error).strip())[0].rstrip(".")
    return (
        f"torch {torch.__version__}, built for CUDA {torch.version.cuda}, cannot use {gpu}: {reason}.\n"
        f"Install a driver for CUDA {torch.version.cuda}, or a build of torch for the CUDA version that "
        "nvidia-smi shows. A container also needs --gpus all."
    )


def _falls_back(gpus: Sequence[int], key: str) -> bool:
    """Say whether the machine's GPU is of no use, and then tell the user so."""
    if cause := why_unusable(gpus):
        rule = "!" * 80
        advice = f"If you want the CPU, say so with {key}=cpu."
        log.warning(
            "%s\nWARNING: running on the CPU, far slower, because %s\n%s\n%s", rule, cause, advice, rule
        )
    return bool(cause)


def _architecture_fault(gpu: int) -> str | None:
    """A binary (sm) runs on later GPUs of its major version, and PTX (compute) on all later ones."""
    builds = re.findall(r"(sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list()))
    major, minor = torch.cuda.get_device_capability(gpu)
    usable = [
        int(version) <= 10 * major + minor and (kind == "compute" or int(version) // 10 == major)
        for kind, version in builds
    ]
    if any(usable) or not builds:  # A build for AMD's GPUs lists other names.
        return None
    return (
        f"torch {torch.__version__} has no kernels for the GPU {torch.cuda.get_device_name(gpu)}, which is "
        f"sm_{major}{minor}, but only for {', '.join(torch.cuda.get_arch_list())}.\n"
        "Install a build of torch for another CUDA version, which has them."
    )


def _are_hidden() -> bool:
    """CUDA reads its list up to the first entry that names no GPU, such as an empty one or -1."""
    listed = re.match(r"\s*(\d|GPU-|MIG-)", os.environ.get("CUDA_VISIBLE_DEVICES", "0"))
    return not listed or os.environ.get("NVIDIA_VISIBLE_DEVICES") in ("", "none")


def _find_gpu() -> str | None:
    """Ask the driver for a GPU. If that is missing or broken, the kernel still knows of the hardware."""
    with suppress(OSError, subprocess.TimeoutExpired):
        query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
        answer = subprocess.run(query, capture_output=True, text=True, errors="replace", timeout=10)
        if answer.returncode == 0 and answer.stdout.strip():
            return f"the GPU {answer.stdout.strip().splitlines()[0].replace(', ', ' with driver ')}"
        if answer.returncode in (0, _NO_DEVICES):
            return None
    found = any(_ROOT.glob("dev/nvidia[0-9]*")) or any(map(_is_gpu, _ROOT.glob("sys/bus/pci/devices/*")))
    return "this machine's NVIDIA GPU" if found else None


def _is_gpu(device: Path) -> bool:
    """Say whether a PCI device has NVIDIA's vendor number and the class of display controllers."""
    with suppress(OSError):
        vendor, kind = ((device / name).read_text() for name in ("vendor", "class"))
        return vendor.startswith("0x10de") and kind.startswith("0x03")
    return False
