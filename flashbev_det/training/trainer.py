"""A Lightning trainer from the `trainer` config group."""

import logging
import sys
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import TQDMProgressBar
from pytorch_lightning.utilities.exceptions import MisconfigurationException
from pytorch_lightning.utilities.warnings import PossibleUserWarning

from flashbev_det.errors import UserError


def build_trainer(
    config: Mapping[str, Any], *, tf32: bool, callbacks: list[Callback], **fixed: Any
) -> Trainer:
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = tf32
    warnings.filterwarnings("ignore", category=PossibleUserWarning)  # Guesses about workers and intervals.
    warnings.filterwarnings("ignore", ".*LeafSpec")  # Lightning's own use of torch.
    logging.getLogger("pytorch_lightning").setLevel(logging.WARNING)  # Banners and advertisements.
    if config.get("enable_progress_bar", True):
        # In a log file, every refresh is another line.
        callbacks = [*callbacks, TQDMProgressBar(refresh_rate=1 if sys.stdout.isatty() else 100)]
    try:
        return Trainer(**{"enable_model_summary": False, **config}, callbacks=callbacks, **fixed)
    except (MisconfigurationException, TypeError, ValueError) as error:
        raise UserError(f"trainer: {error}") from error
