"""A run's checkpoints: the last, the best, and never another run's."""

import logging
import math
import shlex
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.plugins.io import TorchCheckpointIO

from flashbev_det.checkpoints.files import load_plain, load_upgraded, save_atomically
from flashbev_det.checkpoints.paths import state_without_paths
from flashbev_det.core.errors import require
from flashbev_det.core.files import remove_if_empty, remove_partial_files, replacing, writing
from flashbev_det.evaluation.detection.report import headlines, selection_key

log = logging.getLogger(__name__)

LAST, BEST = "last.ckpt", "best.ckpt"


class AtomicFiles(TorchCheckpointIO):
    """Lightning's own writer copies from the temporary folder, and its reader knows no earlier format."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if "callbacks" in checkpoint:
            checkpoint = checkpoint | {"callbacks": state_without_paths(checkpoint["callbacks"])}
        save_atomically(Path(path), checkpoint)

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> dict[str, Any]:
        return load_upgraded(Path(path))


@contextmanager
def claim(folder: Path, resumed: Path | None) -> Iterator[None]:
    """Make a run's `folder` of checkpoints. It must have none, unless its newest is the one `resumed`."""
    with ExitStack() as stack:
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            stack.callback(remove_if_empty, folder)
        newest = next((folder / name for name in (LAST, BEST) if (folder / name).exists()), None)
        require(
            newest is None or (resumed and resumed.samefile(newest)),
            f"{newest} exists: continue that run with resume={shlex.quote(str(newest))}, "
            "or choose another output_dir",
        )
        remove_partial_files(folder)
        yield


class KeepBest(Callback):
    """Saves after each validation that beats the file's own, by the score that `selection_key` names.

    With `patience`, it ends the run after so many validations in a row that do not.
    """

    def __init__(self, path: Path, patience: int | None = None) -> None:
        self.path, self.patience, self.score, self.step = path, patience, -math.inf, -1
        self.scale: str | None = None  # The key of `score`. A file without one has NDS or a mask's IoU.
        self.is_announced = False
        self.validated: set[int] = set()  # Steps, not a count, because a resumed run may repeat a validation.

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_global_zero and self.path.exists():
            best = load_plain(self.path)
            self.score, self.step = best.get("best_score", -math.inf), best["global_step"]
            self.scale = best.get("best_by")

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if trainer.sanity_checking or trainer.fast_dev_run:
            return
        key = selection_key(pl_module.scores)
        score = float(pl_module.scores[key]) if key else math.nan
        if key and trainer.is_global_zero and not self.is_announced:
            self._go_by(key, pl_module.scores)
        self.validated.add(trainer.global_step)
        if trainer.strategy.broadcast(score > self.score):
            self.score, self.step = score, trainer.global_step
            trainer.save_checkpoint(self.path)
        if self.patience and trainer.state.fn == "fit":
            require(key, "early_stopping needs a validation split with labels, and NDS or an IoU to go by")
            waited = sum(self.step < step <= trainer.global_step for step in self.validated)
            if trainer.strategy.broadcast(waited >= self.patience):
                trainer.should_stop = True
                log.info("Stopping early: %d validations have not beaten step %d.", waited, self.step)

    def _go_by(self, key: str, scores: dict[str, Any]) -> None:
        """Say which score decides. A stored best of another score cannot be compared, and is set aside."""
        log.info("%s is picked by %s (%s).", self.path.name, headlines(scores)[key], key)
        is_comparable = self.scale == key if self.scale else key != "weighted_ap"
        if self.path.exists() and not is_comparable:
            aside = self.path.with_stem(f"best-step-{self.step}")
            with replacing(aside) as partial:
                shutil.copyfile(self.path, partial)
            log.info("The best so far was picked by another score, and is kept as %s.", aside.name)
            self.score = -math.inf
        self.scale = key
        self.is_announced = True

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint.update(best_score=self.score, best_by=self.scale, validated_steps=sorted(self.validated))

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self.validated = set(checkpoint.get("validated_steps", []))
