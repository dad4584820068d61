"""A sample's found, missed and false boxes become shapes for the page, from above and in its images."""

import base64
import io
from dataclasses import dataclass

import cv2
import numpy as np
from PIL import Image

from flashbev_det.core.geometry.frames import resizing, transform
from flashbev_det.core.geometry.lens import Lens, is_inside
from flashbev_det.data.tables.splits import Split
from flashbev_det.evaluation.analysis.thresholds import WorstSample
from flashbev_det.viz.recorded import sample_scene
from flashbev_det.viz.scene import View
from flashbev_det.viz.style import draw_lines

SIDE = 1000  # The page's width in the units of its drawings, each of which is about a pixel on a screen.
_PIXELS = 1.4  # Of an image, in each such unit.
# These are the colours of page.css.
_COLOURS = {
    "unscored": (200, 170, 255),
    "right": (90, 200, 250),
    "false": (255, 80, 130),
    "missed": (255, 200, 50),
}
_EDGES = [(a + floor, (a + 1) % 4 + floor) for floor in (0, 4) for a in range(4)] + [
    (a, a + 4) for a in range(4)
]
_EDGE_POINTS = 48  # A lens bends an edge, and the camera may see only a part of it.
_LETTER = np.array([7.5, 14])  # The width and height of one.
# The shortest sides from above. They differ, so that neither a label nor its box hides the other.
_LEAST_LABEL = 8
_LEAST_BOX = 12
_GRAZED = 0.02  # The share of a large box that a tag may cover.
_MISTAKES = ("missed", "false")


@dataclass(frozen=True)
class Mark:
    kind: str  # "found", or a key of `_COLOURS`.
    name: str
    score: float | None  # None for a label.
    corners: np.ndarray  # (8, 3) in the ego frame


Outline = tuple[Mark, np.ndarray]  # A box with points (K, 2) along its edges.


@dataclass(frozen=True)
class ScoreTag:
    kind: str
    text: str
    x: float
    y: float


@dataclass(frozen=True)
class Panel:
    name: str
    width: float
    height: float
    image: str | None  # A data URL.
    tags: list[ScoreTag]


@dataclass(frozen=True)
class SampleFigure:
    worst: WorstSample
    above: Panel
    outlines: list[Outline]  # From above, each with its path (7, 2).
    origin: np.ndarray  # (2,): where the vehicle is
    rings: dict[int, float]  # Their radii, by metres.
    cameras: list[Panel]  # The one that sees the most mistakes is first, and as wide as the page.


def draw_sample(split: Split, worst: WorstSample, scored_range: float) -> SampleFigure:
    """Draw a sample. The view from above has x up and y to the left, and fits the boxes and the vehicle."""
    scene = sample_scene(split, worst.sample, needs=())
    marks = _marks(split, worst)
    flat = np.concatenate([np.zeros((1, 2)), *(mark.corners[:, :2] for mark in marks)])
    # A false box may have any size, and must not shrink the rest to a dot.
    low = flat.min(0).clip(-1.1 * scored_range)
    high = flat.max(0).clip(max=1.1 * scored_range)
    extent = np.maximum(1.12 * (high - low), 20)
    span = extent.max()
    size = np.array([SIDE, round(SIDE * extent[0] / span)])

    def place(points: np.ndarray) -> np.ndarray:
        return size / 2 - (points[..., :2] - (low + high) / 2)[..., ::-1] * SIDE / span

    outlines = []
    for mark in marks:
        roof = _at_least(place(mark.corners[:4]), _LEAST_LABEL if mark.score is None else _LEAST_BOX)
        nose = (roof[0] + roof[3]) / 2  # A line from the centre to it shows the heading.
        outlines.append((mark, np.array([roof.mean(0), nose, *roof, nose])))
    cloud = None if scene.points is None else _cloud(place(scene.points), size)
    above = Panel("From above", SIDE, size[1], cloud, _tags(outlines, size))
    step = 10 * int(np.ceil(span / 120))
    rings = {metres: metres * SIDE / span for metres in range(step, int(span) + 1, step)}
    return SampleFigure(worst, above, outlines, place(np.zeros(2)), rings, _cameras(scene.views, marks))


def _marks(split: Split, worst: WorstSample) -> list[Mark]:
    """List the boxes in the order of drawing, which has the mistakes on top."""
    ego_from_global = np.linalg.inv(split.keyframes.global_from_ego[worst.sample])
    marks = []
    for kind in ("found", *_COLOURS):
        boxes = getattr(worst.outcomes, kind)[::-1]
        corners = transform(ego_from_global, boxes.cuboids.corners())
        # A false box's rotation may be all zeros. Then only its centre is known.
        corners = np.where(
            np.isnan(corners), transform(ego_from_global, boxes.cuboids.centre)[:, None], corners
        )
        for label, score, own in zip(boxes.label, boxes.score.tolist(), corners, strict=True):
            name = split.classes.names[label] if label >= 0 else "another class"
            marks.append(Mark(kind, name, score if kind in ("right", "false") else None, own))
    return marks


def _at_least(roof: np.ndarray, least: float) -> np.ndarray:
    """Stretch a rectangle (4, 2) about its centre, until each of its sides is `least` long."""
    along = roof[0] - roof[1]
    heading = np.arctan2(along[1], along[0])
    axes = np.array([[np.cos(heading), np.sin(heading)], [-np.sin(heading), np.cos(heading)]])
    half = np.abs((roof - roof.mean(0)) @ axes.T).max(0).clip(least / 2)
    return roof.mean(0) + (half * [(1, -1), (-1, -1), (-1, 1), (1, 1)]) @ axes


def _cameras(views: list[View], marks: list[Mark]) -> list[Panel]:
    """Draw first the camera with the most mistakes, then those ahead from left to right, then the rest."""
    views = sorted(views, key=lambda view: (view.image_from_ego[2, 0] < 0, -view.image_from_ego[2, 1]))
    mistakes = [mark for mark in marks if mark.kind in _MISTAKES]

    def mistakes_in(view: View) -> int:
        size = view.image.shape[1::-1]
        return sum(bool(is_inside(_edges(view, mark, 1), size).any()) for mark in mistakes)

    first = max(views, key=mistakes_in, default=None)
    views.sort(key=lambda view: view is not first)
    return [_camera(view, marks, SIDE if view is first else SIDE // 2) for view in views]


def _edges(view: View, mark: Mark, scale: float) -> np.ndarray:
    """Return pixels (12, K, 2) along a box's edges, in the image at that `scale`."""
    intrinsic = np.eye(3) if view.intrinsic is None else view.intrinsic
    camera_from_ego = np.linalg.inv(intrinsic) @ view.image_from_ego
    starts, ends = mark.corners[np.transpose(_EDGES)]
    points = transform(camera_from_ego, np.linspace(starts, ends, _EDGE_POINTS, axis=1))
    return (view.lens or Lens(())).project(points, resizing((scale, scale)) @ intrinsic)


def _camera(view: View, marks: list[Mark], width: int) -> Panel:
    scale = _PIXELS * width / view.image.shape[1]
    method = cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC
    image = cv2.resize(view.image, None, fx=scale, fy=scale, interpolation=method)
    outlines = []
    for mark in (mark for mark in marks if mark.kind in _COLOURS):
        edges = _edges(view, mark, scale)
        if (seen := is_inside(edges, image.shape[1::-1])).any():
            steps = np.stack([edges[:, :-1], edges[:, 1:]], 2)[seen[:, :-1] | seen[:, 1:]]
            draw_lines(image, steps[np.isfinite(steps).all((1, 2))], _COLOURS[mark.kind])
            outlines.append((mark, edges[seen] / _PIXELS))
    height = len(image) / _PIXELS
    tags = _tags(outlines, np.array([width, height]))
    return Panel(view.name, width, height, _data_url(Image.fromarray(image), "jpeg"), tags)


def _tags(outlines: list[Outline], size: np.ndarray) -> list[ScoreTag]:
    """Put each box's score beside it, false boxes first. A score that would hide anything is left out."""
    bounds = np.array([(path.min(0), path.max(0)) for _, path in outlines]).reshape(-1, 2, 2)
    taken = bounds
    tags = []
    for (mark, _), (low, high) in zip(outlines[::-1], bounds[::-1], strict=True):
        if mark.score is None or (high < 0).any() or (low > size).any():
            continue
        text = np.format_float_positional(mark.score, 2, fractional=False, trim="-")
        half = _LETTER * (len(text), 1) / 2
        for side in ((0, -1), (0, 1), (1, 0), (-1, 0)):
            spot = np.clip((low + high) / 2 + ((high - low) / 2 + half + 1) * side, half, size - half)
            common = np.minimum(taken[:, 1], spot + half) - np.maximum(taken[:, 0], spot - half)
            if (common.clip(0).prod(1) <= _GRAZED * (taken[:, 1] - taken[:, 0]).prod(1)).all():
                taken = np.concatenate([taken, [(spot - half, spot + half)]])
                tags.append(ScoreTag(mark.kind, text, *spot.tolist()))
                break
    return tags


def _cloud(points: np.ndarray, size: np.ndarray) -> str:
    """Draw the points (P, 2) with one pixel for each unit, since smaller dots would be too faint."""
    pixels = (points - 0.5).round()
    image = np.zeros(size[::-1], bool)
    x, y = pixels[is_inside(pixels, size.tolist())].astype(int).T
    image[y, x] = True
    picture = Image.fromarray(image)
    picture.info["transparency"] = 0
    return _data_url(picture, "png")


def _data_url(image: Image.Image, kind: str) -> str:
    image.save(content := io.BytesIO(), kind, quality=82, subsampling=0)
    return f"data:image/{kind};base64,{base64.b64encode(content.getvalue()).decode()}"
