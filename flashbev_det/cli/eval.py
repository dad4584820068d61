"""`flashbev eval` scores a checkpoint on a split, and writes its submission file."""

import json
import logging
from contextlib import nullcontext
from pathlib import Path

from flashbev_det.checkpoints.files import read_checkpoint
from flashbev_det.cli import written
from flashbev_det.cli.program import run_verb
from flashbev_det.core.errors import require
from flashbev_det.core.files import replacing_together
from flashbev_det.core.ranks import is_first_process
from flashbev_det.data.loader import NuScenesData
from flashbev_det.data.tables.root import Index, open_stored
from flashbev_det.data.tables.splits import Split, noting_overlap
from flashbev_det.evaluation.detection.kitti import format_kitti
from flashbev_det.evaluation.detection.kitti_report import is_kitti, kitti_outputs
from flashbev_det.evaluation.detection.official import check_detection, require_devkit_can_score
from flashbev_det.evaluation.detection.protocol import protocol_for
from flashbev_det.evaluation.detection.report import write_report
from flashbev_det.evaluation.server import broken_rules, is_for_server, write_zip
from flashbev_det.evaluation.submission import read_results
from flashbev_det.inference.tuned.graphs import TunedRunner, check_tuned
from flashbev_det.parts import BEVModel
from flashbev_det.parts.mirroring import MirroredRunner
from flashbev_det.parts.runner import Predict, Runner
from flashbev_det.settings.schema import parse
from flashbev_det.settings.scoring import ScoringRules
from flashbev_det.settings.verbs import Ablate, Eval
from flashbev_det.training.logs import log_settings
from flashbev_det.training.module import BEVModule
from flashbev_det.training.trainer import build_trainer, trainer_errors

log = logging.getLogger(__name__)


@trainer_errors()
def main(settings: Eval, output_dir: Path) -> None:
    fixed = {"logger": False, "enable_checkpointing": False, "default_root_dir": output_dir}
    trainer = build_trainer(settings.trainer, tf32=settings.tf32, callbacks=[], **fixed)
    require(trainer.limit_val_batches, "trainer.limit_val_batches=0 leaves nothing to evaluate")
    model, index, data, rules = stored_run(settings)
    if settings.tuned:
        check_tuned(model, trainer.strategy.root_device, settings.ops)
    split = data.val.split
    if settings.scoring.official:
        has_scores = model.box_head is not None and not split.is_unlabelled
        require(has_scores, "scoring.official needs a model that gives boxes, and a split with annotations")
        require_devkit_can_score(split, protocol_for(split.classes.names, rules))
    runner: Predict = Runner(model, settings.ops)
    if settings.tta:
        runner = MirroredRunner(runner, model, settings.ops, data.settings)
    log_settings(trainer.loggers, settings)
    zips = ["results_nusc.zip"] if model.box_head is not None and is_for_server(split) else []
    staging = replacing_together(output_dir, written.EVAL, [*written.score_files(settings.scoring), *zips])
    with staging if is_first_process() else nullcontext(output_dir) as folder:
        plain = folder / "plain" if settings.tuned else folder
        module = BEVModule(model, settings.ops, data.val, plain, scoring=rules)
        module.runner = runner
        module.notes = [str(runner)] if settings.tta else []
        if is_first_process():
            plain.mkdir(exist_ok=True)
        trainer.validate(module, data, verbose=False)
        if settings.tuned:
            tuned: Predict = TunedRunner(Runner(model, settings.ops), settings.tuned)
            if settings.tta:
                tuned = MirroredRunner(tuned, model, settings.ops, data.settings)
            module.switch_runner(tuned, "The tuned mode", folder)
            trainer.validate(module, data, verbose=False)
        if is_first_process() and model.box_head is not None and is_kitti(index):
            _add_kitti(index, split, folder)
        if is_first_process() and zips:
            write_zip(folder / "results_nusc.json")
            print(f"For the test server: {output_dir / zips[0]}")
            for fault in broken_rules(
                split, module.scores["samples"], data.settings, model.needs().past or 0
            ):
                log.warning(fault)
    if is_first_process():
        if settings.scoring.official:
            results = output_dir / "results_nusc.json"
            tables = split.root / split.version
            print(check_detection(module.scores, results, tables, split.name, output_dir))
        print(f"Outputs: {output_dir}")


def _add_kitti(index: Index, split: Split, output_dir: Path) -> None:
    """Write the pass's boxes as KITTI's result files, and add their table to its report."""
    submission, _ = read_results(output_dir / "results_nusc.json", index, split)
    if table := kitti_outputs(submission, index, split, output_dir):
        report = json.loads((output_dir / "metrics.json").read_bytes())
        write_report(output_dir, report | table | {"notes": report["notes"] + table["notes"]})
        print(format_kitti(table["kitti"]), *(f"Note: {note}" for note in table["notes"]), sep="\n")


def stored_run(settings: Eval | Ablate) -> tuple[BEVModel, Index, NuScenesData, ScoringRules]:
    """Open a checkpoint's model, dataset, batches and scoring, under the keys that are given."""
    checkpoint = read_checkpoint(settings.checkpoint)
    model = checkpoint.model(settings.trusted_targets, settings.model.head)
    stored = parse(ScoringRules, checkpoint.config.get("scoring", {}), "scoring.")
    index, data = open_stored(settings.data, checkpoint.data)
    batches = NuScenesData(index, data, model.needs(), without=settings.without)
    if data.root == checkpoint.data.root and data.train_split:
        batches.val.split = noting_overlap(batches.val.split, index, data.train_split)
    return model, index, batches, settings.scoring.over(stored)


if __name__ == "__main__":
    run_verb("eval")
