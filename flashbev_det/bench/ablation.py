"""One checkpoint under every op switch: scores, latency, memory, and distance from the tensorized run."""

import csv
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
from flashbev_det.bench.latency import Latency, each_switch, latencies
from flashbev_det.data.module import NuScenesData
from flashbev_det.deploy.compare import Difference, compare
from flashbev_det.geometry.batch import map_tensors
from flashbev_det.metrics.report import headlines
from flashbev_det.models.ops import Ops, describe_ops
from flashbev_det.parts import BEVModel
from flashbev_det.training.scores import Scores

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
    model: BEVModel, data: NuScenesData, device: torch.device, samples: int | None, repeats: int
) -> Ablation:
    """One pass over the first `samples` of the split, in which every switch gets each batch."""
    used = [
        op
        for part in model.modules()
        for kind, ops in _SWITCHES.items()
        if isinstance(part, kind)
        for op in ops
    ]
    switches, split = each_switch(*used), data.val.split
    scores = {name: Scores(model, data.val) for name in switches}
    differences = dict.fromkeys(switches, Difference())
    count = min(samples or len(data.val), len(data.val))
    loader = data.loader(torch.utils.data.Subset(data.val, range(count)), training=False)
    for batch in tqdm(loader, "Evaluating", unit="batch", disable=None):
        batch = map_tensors(lambda tensor: tensor.to(device), batch)
        predictions = {name: model(batch.frame, ops) for name, ops in switches.items()}
        for name, prediction in predictions.items():
            scores[name].update(batch, prediction)
            differences[name] |= compare(prediction, predictions["tensorized"])

    frame = map_tensors(lambda tensor: tensor[None].to(device), data.val[0].frame)
    times = latencies({name: partial(model, frame, ops) for name, ops in switches.items()}, repeats, device)
    rows = [
        _row(name, scores[name].compute(), times[name], differences[name])
        for name in tqdm(switches, "Scoring", disable=None)
    ]
    caption = [
        f"{'Synthetic ' if split.synthetic else ''}{split.name}: {count} of {len(data.val)} samples.",
        f"Latency is the median of {repeats} float32 calls on one sample; peaks are above the weights.",
        "The difference is from the tensorized run, over the masks' logits and the boxes that both have.",
        f"Fused is {describe_ops(Ops(), device)}.",
        *split.notes,
    ]
    return Ablation("\n".join(caption), rows)


def _row(name: str, scores: dict[str, Any], latency: Latency, difference: Difference) -> dict[str, Any]:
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
    """`ablation.md`, `.csv` and `.png`. Returns the first's text."""
    rows = ablation.rows
    table = tabulate(rows, "keys", "github", floatfmt=[_FORMATS.get(column, ".4f") for column in rows[0]])
    text = f"{table}\n\n{system}\n{ablation.caption}"
    (folder / "ablation.md").write_text(text + "\n", "utf-8")
    with (folder / "ablation.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)

    columns = [column for column in ("Latency ms", "Peak MiB", "IoU", "NDS") if column in rows[0]]
    figure = Figure(figsize=(2 + 2.6 * len(columns), 1.2 + 0.38 * len(rows)), layout="constrained")
    colours = ["silver", *["lightsteelblue"] * (len(rows) - 2), "tab:blue"]
    for axes, column in zip(figure.subplots(1, len(columns), sharey=True), columns, strict=True):
        bars = axes.barh(
            [row["Ops"] for row in rows], np.nan_to_num([row[column] for row in rows]), color=colours
        )
        axes.bar_label(
            bars, [format(row[column], _FORMATS.get(column, ".4f")) for row in rows], padding=3, fontsize=9
        )
        axes.set(title=column, xticks=[], ylim=(len(rows) - 0.4, -0.6))
        axes.margins(x=0.3)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle(f"{ablation.caption.splitlines()[0]}\n{system}", fontsize=9, parse_math=False)
    figure.savefig(folder / "ablation.png", dpi=110)
    return text
