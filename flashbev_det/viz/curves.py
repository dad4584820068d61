"""Precision is plotted against recall."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from flashbev_det.core.files import replacing

_COLUMNS = 5


def write_curves(folder: Path, report: Mapping[str, Any]) -> None:
    """Write `pr_curves.png`, with a plot for each class and a curve for each matching distance."""
    curves = report["precision"]
    rows = -(-len(curves) // _COLUMNS)
    columns = min(len(curves), _COLUMNS)
    figure = Figure(figsize=(0.8 + 2.5 * max(columns, 2), 0.9 + 2.3 * rows))
    # Margins in inches, since a layout engine would take seconds.
    width, height = figure.get_size_inches()
    figure.subplots_adjust(0.7 / width, 0.6 / height, 1 - 0.15 / width, 1 - 0.75 / height, 0.12, 0.3)
    for n, (name, by_distance) in enumerate(curves.items()):
        axes = figure.add_subplot(
            rows, columns, n + 1, xlim=(0, 1), ylim=(0, 1.03), xticks=[0, 0.5, 1], yticks=[0, 0.5, 1]
        )
        colours = colormaps["viridis"](np.linspace(0.85, 0.1, len(by_distance)))
        for colour, (distance, precision) in zip(colours, by_distance.items(), strict=True):
            axes.plot(np.linspace(0, 1, len(precision)), precision, color=colour, label=f"{distance:g} m")
        outcome = f"AP {report['mean_dist_aps'][name]:.3f}" if report["label_counts"][name] else "no boxes"
        axes.set_title(f"{name}: {outcome}", fontsize=10, y=1, parse_math=False)
        axes.set(xlabel="recall", ylabel="precision")
        axes.label_outer()
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="upper right", ncols=4, frameon=False)
    title = f"{'Synthetic ' if report['synthetic'] else ''}{report['split']}: mAP {report['mean_ap']:.3f}"
    figure.suptitle(title, x=0.01, ha="left", parse_math=False)
    with replacing(folder / "pr_curves.png") as partial:
        figure.savefig(partial, dpi=100)
