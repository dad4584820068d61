"""An ablation runs one checkpoint under every op switch, for its scores, latency, memory and rounding."""

import csv
import io
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from tabulate import tabulate
from tqdm import tqdm

from flashbev_det import models
from flashbev_det.cli.bench.latency import Latency, each_switch, latencies
from flashbev_det.core.batch import map_tensors
from flashbev_det.core.files import replacing, write_file
from flashbev_det.data.loader import NuScenesData, Remembering
from flashbev_det.evaluation.detection.report import headlines
from flashbev_det.inference.comparison import Deviation, compare
from flashbev_det.parts import BEVModel
from flashbev_det.parts.runner import Runner, describe_ops
from flashbev_det.settings.ops import Ops
from flashbev_det.settings.scoring import ScoringRules
from flashbev_det.training.module import Scores

# The switches that each part obeys.
_SWITCHES: dict[type, tuple[str, ...]] = {
    models.SamplingView: ("view_transform",),
    models.CrossAttentionView: ("cross_attention",),
    models.SparseHead: ("sparse_conv", "branches", "decode", "nms", "row_selective"),
    models.VoxelHead: ("sparse_conv", "branches", "decode", "nms", "row_selective"),
    models.DenseHead: ("decode", "nms", "row_selective"),
}
_FORMATS = {"Latency ms": ",.2f", "Peak MiB": ",.1f", "Largest difference": ".1e"}


@dataclass(frozen=True)
class Ablation:
    caption: str
    rows: list[dict[str, Any]]


@torch.inference_mode()
def run_ablation(
    model: BEVModel,
    data: NuScenesData,
    device: torch.device,
    samples: int | None,
    repeats: int,
    rules: ScoringRules,
) -> Ablation:
    """Make one pass over the first `samples` of the split, in which every switch gets each batch."""
    used = [
        op
        for part in model.modules()
        for kind, ops in _SWITCHES.items()
        if isinstance(part, kind)
        for op in ops
    ]
    if device.type == "cuda":  # There the sparse convolution runs the large dense ones too.
        used.append("sparse_conv")
    switches = each_switch(*used)
    runners = {name: Runner(model, ops) for name, ops in switches.items()}
    split = data.val.split
    scores = {name: Scores(model, data.val, rules) for name in switches}
    differences = dict.fromkeys(switches, Deviation())
    count = min(samples or len(data.val), len(data.val))
    variants = {name: Remembering(runner) for name, runner in runners.items()}
    for batch in tqdm(data.first_of_val(count), "Evaluating", unit="batch", disable=None):
        batch = map_tensors(lambda tensor: tensor.to(device), batch)
        predictions = {name: run(batch.frame) for name, run in variants.items()}
        for name, prediction in predictions.items():
            scores[name].update(batch, prediction)
            differences[name] |= compare(prediction, predictions["tensorized"])

    frame = map_tensors(lambda tensor: tensor[None].to(device), data.val[0].frame)
    times = latencies({name: partial(runner, frame) for name, runner in runners.items()}, repeats, device)
    computed = {name: scores[name].compute() for name in tqdm(switches, "Scoring", disable=None)}
    rows = [_row(name, computed[name], times[name], differences[name]) for name in switches]
    caption = [
        f"{'Synthetic ' if split.synthetic else ''}{split.name}: {count} of {len(data.val)} samples.",
        f"Latency is the median of {repeats} float32 calls on one sample; peaks are above the weights.",
        "The difference is from the tensorized run, over the masks' logits and the boxes that both have.",
        f"Fused is {describe_ops(Ops(), device)}.",
        *split.notes,
        *computed["tensorized"].get("detection_notes", ()),
    ]
    return Ablation("\n".join(" ".join(line.split()) for line in caption), rows)


def _row(name: str, scores: dict[str, Any], latency: Latency, difference: Deviation) -> dict[str, Any]:
    labels = headlines(scores)
    masks_first = sorted(labels, key=lambda key: not key.endswith("_iou"))
    return {
        "Ops": name,
        **{"IoU" if key == "vehicle_iou" else labels[key]: scores[key] for key in masks_first},
        "Latency ms": latency.time_us / 1000,
        "Peak MiB": latency.peak_mib,
        "Largest difference": difference.largest,
        **({"Unmatched boxes": difference.unmatched} if "mean_ap" in scores else {}),
    }


def write_ablation(folder: Path, ablation: Ablation, system: str) -> str:
    """Write `ablation.md`, `.csv` and `.png`, and return the first's text without Markdown's escapes."""
    rows = ablation.rows
    lines = [system, *ablation.caption.splitlines()]
    names = list(rows[0])
    values = [list(row.values()) for row in rows]

    def text(escape: Callable[[str], str]) -> str:
        formats = [_FORMATS.get(name, ".4f") for name in names]
        table = tabulate(values, list(map(escape, names)), "github", floatfmt=formats)
        return "\n".join([table, "", *map(escape, lines)])

    write_file(folder / "ablation.md", text(_in_markdown) + "\n")
    # A spreadsheet would run a name that starts like a formula.
    header = [f"'{name}" if name.startswith(tuple("=+-@")) else name for name in names]
    csv.writer(content := io.StringIO()).writerows([header, *values])
    write_file(folder / "ablation.csv", content.getvalue())
    with replacing(folder / "ablation.png") as file:
        _plot(rows, f"{lines[1]}\n{system}").savefig(file, dpi=110)
    return text(str)


def _in_markdown(line: str) -> str:
    """Turn the marks that any dialect of Markdown acts on into character references, which all show."""
    anywhere = r"[\\`*\[\]<>&|~$@#^{}]|(?<![^\W_])_|_(?![^\W_])"  # An underscore within a word is harmless.
    in_links = r":(?=\S)|(?<=www)\."
    at_the_start = r"^[-+=]|(?<=\d)[.)](?=\s)"
    return re.sub(f"{anywhere}|{in_links}|{at_the_start}", lambda mark: f"&#{ord(mark[0])};", line)


def _plot(rows: list[dict[str, Any]], title: str) -> Figure:
    columns = [column for column in ("Latency ms", "Peak MiB", "IoU", "NDS") if column in rows[0]]
    figure = Figure(figsize=(2 + 2.6 * len(columns), 1.2 + 0.38 * len(rows)), layout="constrained")
    colours = ["silver", *["lightsteelblue"] * (len(rows) - 2), "tab:blue"]
    [panels] = figure.subplots(1, len(columns), sharey=True, squeeze=False)
    for axes, column in zip(panels, columns, strict=True):
        bars = axes.barh(
            [row["Ops"] for row in rows], np.nan_to_num([row[column] for row in rows]), color=colours
        )
        axes.bar_label(
            bars, [format(row[column], _FORMATS.get(column, ".4f")) for row in rows], padding=3, fontsize=9
        )
        axes.set(title=column, xticks=[], ylim=(len(rows) - 0.4, -0.6))
        axes.margins(x=0.3)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle(title, fontsize=9, parse_math=False)
    return figure
