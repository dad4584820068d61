"""The `device=` and `tf32=` keys."""

import torch

from flashbev_det.errors import UserError, require


def choose_device(device: str | torch.device | None) -> torch.device:
    if device in (None, "auto"):
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        chosen = torch.device(device)
    except (RuntimeError, TypeError):
        raise UserError(f"device must be auto, cpu or cuda, not {device}") from None
    require(chosen.type in ("cpu", "cuda"), f"device must be auto, cpu or cuda, not {device}")
    require(
        chosen.type == "cpu" or (chosen.index or 0) < torch.cuda.device_count(),
        f"device={device}, but torch finds no such GPU",
    )
    return chosen


def allow_tf32(allowed: bool) -> None:
    """Without it, both op sets give the same boxes."""
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = allowed
