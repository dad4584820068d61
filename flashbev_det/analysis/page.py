"""`report.html`: one file without scripts or links to others. Jinja escapes every name that it is given."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from flashbev_det.analysis.drawing import SIDE, Picture
from flashbev_det.analysis.figures import Analysis, Finding
from flashbev_det.analysis.findings import CAUSE_NAMES
from flashbev_det.analysis.resampling import FEW_SCENES, Comparison


def render_page(
    runs: Sequence[Analysis],
    comparison: Comparison | None,
    findings: Sequence[Finding],
    pictures: Sequence[Picture],
) -> str:
    loader = PackageLoader("flashbev_det.analysis")
    pages = Environment(
        loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    pages.add_extension("jinja2.ext.do")
    pages.filters |= {"number": _number, "path": _path, "round_up": _round_up}
    pages.globals |= {
        "runs": runs,
        "CAUSE_NAMES": CAUSE_NAMES,
        "FEW_SCENES": FEW_SCENES,
        "SIDE": SIDE,
        "np": np,
    }
    return pages.get_template("page.html").render(comparison=comparison, findings=findings, pictures=pictures)


def _number(value: float | None, form: str = ".3f") -> str:
    """A dash if it is undefined. What rounds to zero has no minus sign."""
    if value is None or math.isnan(value):
        return "\N{EN DASH}"
    text = format(value, form)
    return text.replace("-", "\N{MINUS SIGN}") if text.strip("+-0.%") else text.lstrip("+-")


def _path(x: Any, y: Any) -> str:
    """An SVG path through those of the points that are defined."""
    points = [f"{a:.1f} {b:.1f}" for a, b in zip(x, y, strict=True) if math.isfinite(a + b)]
    return f"M{'L'.join(points)}" if points else ""


def _round_up(values: Any) -> float:
    """A round end for an axis that must hold the sizes of all `values`."""
    most = np.nanmax(np.abs([*values, 0.01]))
    power = 10.0 ** math.floor(math.log10(most))
    return next(step * power for step in (1, 1.5, 2, 3, 4, 5, 6, 8, 10) if most <= step * power * (1 + 1e-9))
