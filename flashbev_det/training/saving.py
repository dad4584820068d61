"""A run's checkpoints: the last, the best, and never another run's."""

import logging
import math
import shlex
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.plugins.io import TorchCheckpointIO

from flashbev_det.checkpoints.files import load_plain, load_upgraded, save_atomically
from flashbev_det.errors import UserError, require
from flashbev_det.locks import Held, locked
from flashbev_det.metrics.report import headlines
from flashbev_det.outputs import remove_if_empty, remove_partial_files, writing

log = logging.getLogger(__name__)

LAST, BEST = "last.ckpt", "best.ckpt"


class AtomicFiles(TorchCheckpointIO):
    """Lightning's own writer copies from the temporary folder, and its reader knows no earlier format."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        save_atomically(Path(path), checkpoint)

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> dict[str, Any]:
        return load_upgraded(Path(path))


@contextmanager
def claim(folder: Path, resumed: Path | None) -> Iterator[None]:
    """Holds a run's `folder` of checkpoints. It must have none, unless its newest is the one `resumed`."""
    with ExitStack() as stack:
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            stack.callback(remove_if_empty, folder)
            try:  # The command holds all of `output_dir`, but a run of release 0.1 locks only this file.
                stack.enter_context(locked(folder / ".lock", listen=False))
            except Held:
                raise UserError(f"another run is writing to {folder}: choose another output_dir") from None
        newest = next((folder / name for name in (LAST, BEST) if (folder / name).exists()), None)
        require(
            newest is None or (resumed and resumed.samefile(newest)),
            f"{newest} exists: continue that run with resume={shlex.quote(str(newest))}, "
            "or choose another output_dir",
        )
        remove_partial_files(folder)
        yield


class KeepBest(Callback):
    """Saves after each validation that beats the file's own: by NDS, or else by the first mask's IoU.

    With `patience`, it ends the run after so many validations in a row that do not.
    """

    def __init__(self, path: Path, patience: int | None = None) -> None:
        self.path, self.patience, self.score, self.step = path, patience, -math.inf, -1
        self.validated: set[int] = set()  # Steps, not a count, because a resumed run may repeat a validation.

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_global_zero and self.path.exists():
            best = load_plain(self.path)
            self.score, self.step = best.get("best_score", -math.inf), best["global_step"]

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if trainer.sanity_checking or trainer.fast_dev_run:
            return
        keys = [key for key in headlines(pl_module.scores) if key != "mean_ap"]
        score = float(pl_module.scores[keys[0]]) if keys else math.nan
        self.validated.add(trainer.global_step)
        if trainer.strategy.broadcast(score > self.score):
            self.score, self.step = score, trainer.global_step
            trainer.save_checkpoint(self.path)
        if self.patience and trainer.state.fn == "fit":
            require(keys, "early_stopping needs a validation split with labels, and NDS or an IoU to go by")
            waited = sum(self.step < step <= trainer.global_step for step in self.validated)
            if trainer.strategy.broadcast(waited >= self.patience):
                trainer.should_stop = True
                log.info("Stopping early: %d validations have not beaten step %d.", waited, self.step)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint.update(best_score=self.score, validated_steps=sorted(self.validated))

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self.validated = set(checkpoint.get("validated_steps", []))
