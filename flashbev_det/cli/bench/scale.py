"""The index and the scorer are timed beside the devkit, on generated tables of nuScenes' size."""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from flashbev_det.cli.bench.tables import table
from flashbev_det.data.synthetic.scale import write_scale_dataset
from flashbev_det.settings.schema import as_config
from flashbev_det.settings.training import RunSettings

SHARES = (0.1, 0.3, 1.0)  # Of nuScenes' size. The devkit runs on the last.


@dataclass(frozen=True)
class Usage:
    seconds: float  # Without imports.
    peak_mib: float  # Resident, of the whole process.


@dataclass(frozen=True)
class ScaleResult:
    costs: dict[str, Usage]
    difference: float  # The largest between our scores and the devkit's.
    worker_mib: dict[str, float]  # A data worker's private memory, early in an epoch and at its end.


def run_scale(run: RunSettings) -> ScaleResult:
    """Run all jobs for a camera model. That takes 5 GB of disk, and the devkit needs 20 GB of memory."""
    costs: dict[str, Usage] = {}
    for share in SHARES:
        with tempfile.TemporaryDirectory() as scratch:
            root = Path(scratch, "root")
            write_scale_dataset(root, share)
            (root / "run.json").write_text(json.dumps(as_config(run)))
            costs[f"first start, {share:.0%}"], _ = _measure("index", root)
            costs[f"later start, {share:.0%}"], _ = _measure("index", root)
            costs[f"score, {share:.0%}"], ours = _measure("score", root)
            if share == SHARES[-1]:
                costs["analyze"], _ = _measure("analyze", root)
                costs["analyze, against a second file"], _ = _measure("analyze_against", root)
                costs["devkit's load"], _ = _measure("devkit_index", root)
                costs["devkit's score, after its load"], theirs = _measure("devkit_score", root)
                _, worker_mib = _measure("epoch", root)
    got = _figures(ours)
    want = _figures(theirs)
    if not np.allclose(got, want, rtol=0, atol=1e-6, equal_nan=True):
        raise RuntimeError("our scores are not the devkit's, so their times are not reported")
    return ScaleResult(costs, float(np.nanmax(np.abs(got - want))), worker_mib)


def format_scale(scale: ScaleResult) -> list[str]:
    rows = [[name, f"{cost.seconds:.2f}", f"{cost.peak_mib:,.0f}"] for name, cost in scale.costs.items()]
    return [
        f"At shares of nuScenes' size. The scores differ from the devkit's by {scale.difference:.1e}.\n"
        f"A worker's private memory is {scale.worker_mib['early']:.1f} MiB early in an epoch, "
        f"and {scale.worker_mib['end']:.1f} MiB at its end.",
        table(rows, ("Work", "Seconds", "Peak MiB")),
    ]


def _measure(job: str, root: Path) -> tuple[Usage, dict[str, Any]]:
    environment = os.environ | {"FLASHBEV_CACHE": str(root.with_name("cache"))}
    out = root.with_name("out.json")
    subprocess.run(
        [sys.executable, "-m", "flashbev_det.cli.bench.jobs", job, root, out], env=environment, check=True
    )
    figures = json.loads(out.read_text())
    return Usage(figures["seconds"], figures["peak_mib"]), figures["result"]


def _figures(scores: dict[str, Any]) -> np.ndarray:
    by_class = [*scores["label_aps"].values(), *scores["label_tp_errors"].values()]
    return np.array(
        [scores["mean_ap"], scores["nd_score"], *(value for each in by_class for value in each.values())]
    )
