"""Each job of `scale` runs in a fresh process: `python -m flashbev_det.cli.bench.jobs JOB ROOT OUT`.

A job imports what it needs itself, so that neither side's memory holds the other's libraries.
"""

import io
import json
import re
import sys
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path


def _index(root: Path) -> Callable[[], object]:
    from flashbev_det.data.tables.root import open_dataset
    from flashbev_det.data.tables.splits import select_split

    import_module("flashbev_ops")  # The check of the cameras would load torch, and imports are not timed.

    def start() -> None:
        index = open_dataset(root, None)
        for name in ("train", "val"):
            select_split(index, name, images=True)

    return start


def _score(root: Path) -> Callable[[], object]:
    from flashbev_det.data.tables.root import open_dataset
    from flashbev_det.data.tables.splits import select_split
    from flashbev_det.evaluation.detection.scoring import score_detections
    from flashbev_det.evaluation.submission import read_submission

    def score() -> dict[str, object]:
        split = select_split(open_dataset(root, None), "val")
        submission, _ = read_submission(root / "results.json", split.keyframes.token)
        return dict(score_detections(submission.boxes, split.ground_truth(), submission.samples))

    return score


def _analyze(root: Path, *, against: bool = False) -> Callable[[], object]:
    """Do all that `flashbev analyze` does, from the tables to its files."""
    from flashbev_det.cli.analyze import main
    from flashbev_det.settings.schema import parse
    from flashbev_det.settings.verbs import Analyze

    file = str(root / "results.json")
    given = {
        "results": file,
        "data": {"root": str(root)},
        "scoring": {},
        "against": file if against else None,
    }

    def quietly() -> None:
        with redirect_stdout(io.StringIO()):
            main(parse(Analyze, given), root)

    return quietly


def _devkit_index(root: Path) -> Callable[[], object]:
    from nuscenes import NuScenes

    return lambda: NuScenes("v1.0-trainval", str(root), verbose=False)


def _devkit_score(root: Path) -> Callable[[], object]:
    from nuscenes.eval.common.config import config_factory
    from nuscenes.eval.detection.evaluate import DetectionEval

    arguments = (
        _devkit_index(root)(),
        config_factory("detection_cvpr_2019"),
        str(root / "results.json"),
        "val",
    )
    return lambda: DetectionEval(*arguments, str(root / "devkit"), verbose=False).evaluate()[0].serialize()


def _epoch(root: Path) -> Callable[[], object]:
    import torch

    from flashbev_det.data.loader import NuScenesData
    from flashbev_det.data.tables.root import open_data
    from flashbev_det.parts.build import build_model
    from flashbev_det.settings.schema import parse
    from flashbev_det.settings.training import RunSettings

    run = parse(RunSettings, json.loads((root / "run.json").read_text()))
    data = replace(run.data, root=str(root), image_size=[32, 64], num_workers=1)
    needs = build_model(run.model, pretrained=False).needs()
    loader = NuScenesData(open_data(data), data, needs, seed=0).train_dataloader()

    def private_mib() -> dict[str, float]:
        """Measure what the worker has written to, after a twentieth of an epoch and at its end."""
        readings = []
        for number, _ in enumerate(loader):
            if number in (len(loader) // 20, len(loader) - 1):
                [worker] = torch.multiprocessing.active_children()
                readings.append(_mib(f"/proc/{worker.pid}/smaps_rollup", "Private_Dirty"))
        return {"early": readings[0], "end": readings[-1]}

    return private_mib


def _mib(file: str, field: str) -> float:
    [kilobytes] = re.findall(rf"^{field}:\s+(\d+) kB", Path(file).read_text(), re.MULTILINE)
    return int(kilobytes) / 1024


_JOBS: dict[str, Callable[[Path], Callable[[], object]]] = {
    "index": _index,
    "score": _score,
    "analyze": _analyze,
    "analyze_against": partial(_analyze, against=True),
    "devkit_index": _devkit_index,
    "devkit_score": _devkit_score,
    "epoch": _epoch,
}


def main(job: str, root: Path, out: Path) -> None:
    call = _JOBS[job](root)
    began = time.perf_counter()
    result = call()
    figures = {"seconds": time.perf_counter() - began, "peak_mib": _mib("/proc/self/status", "VmHWM")}
    out.write_text(json.dumps({**figures, "result": result if isinstance(result, dict) else {}}))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
