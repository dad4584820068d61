"""The `device=`, `trainer.accelerator=` and `tf32=` keys."""

import logging
from collections.abc import Sequence

import torch

from flashbev_det.deploy.gpus import why_unusable
from flashbev_det.errors import UserError, require

log = logging.getLogger(__name__)


def choose_device(device: str | torch.device | None) -> torch.device:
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
    """What to give to Lightning, which takes the CPU in silence, or a GPU that then fails."""
    # Asking for a GPU's architecture starts CUDA, after which a forked process cannot use it.
    gpus = [] if "fork" in strategy or "notebook" in strategy else range(torch.cuda.device_count())
    if accelerator in ("gpu", "cuda"):
        cause = why_unusable(gpus)
        require(not cause, f"trainer.accelerator={accelerator}, but {cause}")
    return "cpu" if accelerator == "auto" and _falls_back(gpus, "trainer.accelerator") else accelerator


def allow_tf32(allowed: bool) -> None:
    """Without it, both op sets give the same boxes."""
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = allowed


def _falls_back(gpus: Sequence[int], key: str) -> bool:
    """Whether the machine's GPU is of no use, in which case the user is told so."""
    if cause := why_unusable(gpus):
        rule = "!" * 80
        advice = f"If you want the CPU, say so with {key}=cpu."
        log.warning(
            "%s\nWARNING: running on the CPU, far slower, because %s\n%s\n%s", rule, cause, advice, rule
        )
    return bool(cause)
