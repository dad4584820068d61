"""A run keeps its last and its best checkpoint, and never replaces another run's."""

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
from flashbev_det.core.errors import UserError, require
from flashbev_det.core.files import remove_if_empty, remove_partial_files, replacing, writing
from flashbev_det.evaluation.detection.report import headlines, numbers, selection_key
from flashbev_det.parts.base import Report
from flashbev_det.training.module import BEVModule

log = logging.getLogger(__name__)

LAST = "last.ckpt"
BEST = "best.ckpt"


class AtomicFiles(TorchCheckpointIO):
    """Lightning's own writer copies from the temporary folder, and its reader knows no earlier format."""

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | Path, storage_options: object = None
    ) -> None:
        if "callbacks" in checkpoint:
            checkpoint = checkpoint | {"callbacks": state_without_paths(checkpoint["callbacks"])}
        save_atomically(Path(path), checkpoint)

    def load_checkpoint(self, path: str | Path, *_: object, **__: object) -> dict[str, Any]:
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
    """This callback saves after each validation that beats the file's own.

    It goes by the score that the model's last task with a `best_by` names, or else by `selection_key`.
    With `patience`, it ends the run after so many validations in a row that are no better.
    """

    def __init__(self, path: Path, patience: int | None = None) -> None:
        self.path = path
        self.patience = patience
        self.score = -math.inf  # The best so far. An error is negated, so that higher is always better.
        self.step = -1
        self.key: str | None = None  # That of `score`. A file without one has NDS or a mask's IoU.
        self.is_announced = False
        self.validated: set[int] = set()  # Steps, not a count, because a resumed run may repeat a validation.

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_global_zero and self.path.exists():
            best = load_plain(self.path)
            self.score = best.get("best_score", -math.inf)
            self.step = best["global_step"]
            self.key = best.get("best_by")

    def on_validation_end(self, trainer: Any, pl_module: LightningModule) -> None:
        if trainer.sanity_checking or trainer.fast_dev_run:
            return
        assert isinstance(pl_module, BEVModule)
        key, score = self._deciding_score(trainer, pl_module)
        if key and trainer.is_global_zero and not self.is_announced:
            self._go_by(key, pl_module.scores)
        self.validated.add(trainer.global_step)
        if trainer.strategy.broadcast(score > self.score):
            self.score = score
            self.step = trainer.global_step
            trainer.save_checkpoint(self.path)
        if self.patience and trainer.state.fn == "fit":
            require(key, "early_stopping needs a validation split with labels, and a score to go by")
            waited = sum(self.step < step <= trainer.global_step for step in self.validated)
            if trainer.strategy.broadcast(waited >= self.patience):
                trainer.should_stop = True
                log.info("Stopping early: %d validations have not beaten step %d.", waited, self.step)

    def _deciding_score(self, trainer: Trainer, module: BEVModule) -> tuple[str | None, float]:
        """Give the key of the last pass's deciding score, and its value, negated if lower is better."""
        scores = numbers(module.scores)
        naming = [task for task in module.model.tasks.values() if task.best_by]
        if not (naming and module.is_scored):
            key = selection_key(module.scores)
            return key, scores[key] if key else math.nan
        key = naming[-1].best_by
        if key not in scores:
            last = self.path.with_name(LAST)
            trainer.save_checkpoint(last)
            raise UserError(
                f"{type(naming[-1]).__name__}.best_by is {key}, which is none of the scores: "
                f"{', '.join(scores)}. Mend it, and continue with resume={shlex.quote(str(last))}"
            )
        return key, -scores[key] if naming[-1].lower_is_better else scores[key]

    def _go_by(self, key: str, scores: Report) -> None:
        """Say which score decides. A stored best of another score cannot be compared, and is set aside."""
        name = headlines(scores).get(key)
        log.info("%s is picked by %s.", self.path.name, f"{name} ({key})" if name else key)
        is_comparable = self.key == key if self.key else name and key != "weighted_ap"
        if self.path.exists() and not is_comparable:
            aside = self.path.with_stem(f"best-step-{self.step}")
            with replacing(aside) as partial:
                shutil.copyfile(self.path, partial)
            log.info("The best so far was picked by another score, and is kept as %s.", aside.name)
            self.score = -math.inf
        self.key = key
        self.is_announced = True

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint.update(best_score=self.score, best_by=self.key, validated_steps=sorted(self.validated))

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self.validated = set(checkpoint.get("validated_steps", []))
