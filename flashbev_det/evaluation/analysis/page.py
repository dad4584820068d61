"""`report.html` is one file without scripts or links, which opens with its conclusions in words.

Jinja escapes every name that it is given.
"""

import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from flashbev_det.evaluation.analysis.drawing import SIDE, SampleFigure
from flashbev_det.evaluation.analysis.figures import Analysis, Finding
from flashbev_det.evaluation.analysis.resampling import FEW_SCENES, Comparison, Difference

CAUSE_NAMES = {
    "missed": "Missed objects",
    "wrong_class": "Wrong classes",
    "position": "Poor positions",
    "duplicate": "Duplicates",
    "background": "Boxes on background",
    "unscored": "Boxes on unscored labels",
}
_PLACES = {
    "distance": "at a distance of {}",
    "visibility": "at a visibility of {}",
    "size": "at a length of {}",
    "speed": "at a speed of {}",
    "light": "in {} scenes",
    "weather": "in {} scenes",
}
# Less than these is not worth a conclusion.
_LEAST_GAIN = 0.001
_LEAST_GAP = 0.02
_LEAST_LABELS = 20
_LEAST_OFFSET = 0.05


def findings(run: Analysis) -> list[Finding]:
    """Put a run's main figures into words."""
    if not run.report["boxes"]:
        return [
            Finding("classes", "There are no predicted boxes.", "Every label is missed, so all scores are 0.")
        ]
    return [
        each for find in (_cause, _classes, _slice, _confusion, _position, _threshold) for each in find(run)
    ]


def comparison_findings(comparison: Comparison) -> list[Finding]:
    """Put a comparison into words, in which A is `results` and B is `against`."""
    overall = comparison.mean_ap
    scenes = comparison.scenes
    detail = f"A minus B is {_interval(overall)} in mAP, and {_interval(comparison.nd_score)} in NDS."
    if scenes < FEW_SCENES:
        claim = f"A has {_relation(overall.difference)} B, on too few scenes to tell it from chance."
        caveat = (
            f"Intervals from only {scenes} scenes are too narrow."
            if scenes > 1
            else "One scene gives no interval."
        )
        return [Finding("comparison", claim, f"{detail} {caveat}")]
    claim = f"A has {_relation(overall.difference)} B"
    if overall.is_clear:
        claim += ", by more than chance"
    elif overall.difference:
        claim += ", but that may be chance"
    found = [Finding("comparison", f"{claim}.", detail)]
    clear = {name: own.difference for name, own in comparison.mean_dist_aps.items() if own.is_clear}
    if clear:
        names = sorted(clear, key=lambda name: -abs(clear[name]))
        listed = ", ".join(f"{name} {clear[name]:+.3f}" for name in names[:5])
        claim = f"AP differs by more than chance in {len(clear)} of {len(comparison.mean_dist_aps)} classes."
        found.append(Finding("comparison", claim, f"The largest: {listed}."))
    return found


def _relation(difference: float) -> str:
    return "the same mAP as" if not difference else f"a {'higher' if difference > 0 else 'lower'} mAP than"


def _interval(own: Difference) -> str:
    return f"{own.difference:+.3f}" + ("" if np.isnan(own.low) else f" ({own.low:+.3f} to {own.high:+.3f})")


def _cause(run: Analysis) -> Iterator[Finding]:
    (first, most), (second, next_most), *_ = sorted(run.causes.items(), key=lambda item: -item[1].gain)
    if most.gain >= _LEAST_GAIN:
        now = run.report["mean_ap"]
        detail = f"Mending only those would raise mAP from {now:.3f} to {now + most.gain:.3f}."
        if next_most.gain >= _LEAST_GAIN:
            detail += f" {CAUSE_NAMES[second]} come next, at {next_most.gain:+.3f}."
        yield Finding("causes", f"{CAUSE_NAMES[first]} cost the most.", detail)


def _classes(run: Analysis) -> Iterator[Finding]:
    counts = run.report["label_counts"]
    aps = {name: ap for name, ap in run.report["mean_dist_aps"].items() if counts[name]}
    if aps and max(aps.values()) - min(aps.values()) >= _LEAST_GAP:
        order = sorted(aps, key=lambda name: (aps[name], -counts[name]))
        detail = f"It has AP {aps[order[0]]:.3f} on {counts[order[0]]:,} labels"
        if ties := sum(aps[name] == aps[order[0]] for name in order[1:]):
            detail += f", and {ties} more {'are' if ties > 1 else 'is'} as weak"
        detail += f". The best is {order[-1]}, with {aps[order[-1]]:.3f}."
        yield Finding("classes", f"The weakest class is {order[0]}.", detail)
    if aps and (absent := len(counts) - len(aps)) and not run.report.get("imported"):
        claim = f"{absent} of the {len(counts)} classes {'have' if absent > 1 else 'has'} no labels here."
        detail = f"Each counts as AP 0. Over the others, mAP is {np.mean(list(aps.values())):.3f}."
        yield Finding("classes", claim, detail)


def _slice(run: Analysis) -> Iterator[Finding]:
    """Find the weakest slice against its own classes' AP, lest it look bad for holding the hard ones."""
    gaps = [
        (part.mean_ap_overall - part.mean_ap, _PLACES[dimension].format(part.name), part)
        for dimension, parts in run.slices.items()
        for part in parts
        if part.labels >= _LEAST_LABELS and part.name != "unknown"
    ]
    if gaps and (worst := max(gaps, key=lambda each: each[0]))[0] >= _LEAST_GAP:
        _, place, part = worst
        detail = (
            f"There mAP is {part.mean_ap:.3f} on {part.labels:,} labels, "
            f"and the same classes have {part.mean_ap_overall:.3f} overall."
        )
        yield Finding("slices", f"It falls off most {place}.", detail)


def _confusion(run: Analysis) -> Iterator[Finding]:
    names = run.confusion.classes
    counts = run.confusion.counts
    mixed = counts[:-1, :-1] * (1 - np.eye(len(names), dtype=int))
    label, box = divmod(int(mixed.argmax()), len(names))
    if mixed.max() >= max(3, 0.01 * counts[label].sum()):
        detail = f"That happens to {mixed.max():,} of its {counts[label].sum():,} labels."
        yield Finding(
            "confusion", f"The commonest confusion is {names[label]} taken for {names[box]}.", detail
        )


def _position(run: Analysis) -> Iterator[Finding]:
    own = run.position.overall
    if own.pairs >= _LEAST_LABELS and max(own.along, own.across) >= _LEAST_OFFSET:
        claim = "Position errors have no main direction."
        if max(own.along, own.across) > 1.5 * min(own.along, own.across):
            claim = f"Position errors are mostly in {'depth' if own.along > own.across else 'bearing'}."
        detail = (
            f"Boxes are off by {own.along:.2f} m along the line of sight, and {own.across:.2f} m across it."
        )
        for bias, sides in ((own.along_bias, ("near", "far")), (own.across_bias, ("far right", "far left"))):
            if abs(bias) >= max(_LEAST_OFFSET, (own.along + own.across) / 4):
                detail += f" On average they are {abs(bias):.2f} m too {sides[bias > 0]}."
        yield Finding("position", claim, detail)


def _threshold(run: Analysis) -> Iterator[Finding]:
    best = run.thresholds.overall.best
    if best.threshold is not None:
        detail = f"It gives a precision of {best.precision:.0%} at a recall of {best.recall:.0%}."
        yield Finding("thresholds", f"The best single score threshold is {best.threshold}.", detail)


def render_page(
    runs: Sequence[Analysis],
    comparison: Comparison | None,
    findings: Sequence[Finding],
    pictures: Sequence[SampleFigure],
) -> str:
    """Return the text of `report.html`."""
    loader = PackageLoader("flashbev_det.evaluation.analysis")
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
    """Format a figure, or give a dash if it is undefined. What rounds to zero has no minus sign."""
    if value is None or math.isnan(value):
        return "\N{EN DASH}"
    text = format(value, form)
    return text.replace("-", "\N{MINUS SIGN}") if text.strip("+-0.%") else text.lstrip("+-")


def _path(x: Iterable[float], y: Iterable[float]) -> str:
    """Return an SVG path through those of the points that are defined."""
    points = [f"{a:.1f} {b:.1f}" for a, b in zip(x, y, strict=True) if math.isfinite(a + b)]
    return f"M{'L'.join(points)}" if points else ""


def _round_up(values: Iterable[float]) -> float:
    """Return a round end for an axis that must hold the sizes of all `values`."""
    most = np.nanmax(np.abs([*values, 0.01]))
    power = 10.0 ** math.floor(math.log10(most))
    return next(step * power for step in (1, 1.5, 2, 3, 4, 5, 6, 8, 10) if most <= step * power * (1 + 1e-9))
