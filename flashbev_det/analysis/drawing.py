"""A sample's found, missed and false boxes as shapes for the page: from above, and in its images."""

import base64
import io
from dataclasses import dataclass

import cv2
import numpy as np
from PIL import Image

from flashbev_det.analysis.outcomes import WorstSample
from flashbev_det.data.splits import Split
from flashbev_det.geometry.frames import resizing, transform
from flashbev_det.geometry.lens import Lens, is_inside
from flashbev_det.inference.scenes import sample_scene
from flashbev_det.viz.scene import View
from flashbev_det.viz.style import draw_lines

SIDE = 500  # Of the view from above, and the width of an image, in the units of the page's drawings.
_PIXELS = 1.5  # Of an image, in each such unit.
_COLOURS = {"right": (90, 200, 250), "missed": (255, 200, 50), "false": (255, 80, 130)}  # As in page.css.
_EDGES = [(a + floor, (a + 1) % 4 + floor) for floor in (0, 4) for a in range(4)] + [
    (a, a + 4) for a in range(4)
]
_EDGE_POINTS = 48  # A lens bends an edge, and the camera may see only a part of it.
_LETTER = np.array([7.5, 14])  # The room that one takes.


@dataclass(frozen=True)
class Mark:
    kind: str  # "found", or a key of `_COLOURS`.
    name: str
    score: float | None  # None for a label.
    corners: np.ndarray  # (8, 3) in the ego frame


@dataclass(frozen=True)
class Tag:
    kind: str
    text: str
    x: float
    y: float


@dataclass(frozen=True)
class Panel:
    name: str
    height: float
    image: str | None  # A data URL.
    tags: list[Tag]


@dataclass(frozen=True)
class Picture:
    worst: WorstSample
    above: Panel
    outlines: list[tuple[Mark, np.ndarray]]  # From above, each with its path (7, 2).
    origin: np.ndarray  # (2,): where the vehicle is
    rings: dict[int, float]  # Their radii, by metres.
    cameras: list[Panel]


def draw_sample(split: Split, worst: WorstSample, reach: float) -> Picture:
    """The view from above has x up and y to the left, and is as large as the boxes and the vehicle need."""
    scene, marks = sample_scene(split, worst.sample, needs=()), _marks(split, worst)
    flat = np.concatenate([np.zeros((1, 2)), *(mark.corners[:, :2] for mark in marks)])
    # A false box may have any size, and must not shrink the rest to a dot.
    low, high = flat.min(0).clip(-1.1 * reach), flat.max(0).clip(max=1.1 * reach)
    span = max(1.12 * (high - low).max(), 20)

    def place(points: np.ndarray) -> np.ndarray:
        return SIDE / 2 - (points[..., :2] - (low + high) / 2)[..., ::-1] * SIDE / span

    outlines = []
    for mark in marks:
        roof = place(mark.corners[:4])
        nose = (roof[0] + roof[3]) / 2  # A line from the centre to it shows the heading.
        outlines.append((mark, np.array([roof.mean(0), nose, *roof, nose])))
    cloud = None if scene.points is None else _cloud(place(scene.points))
    above = Panel("From above", SIDE, cloud, _tags(outlines, SIDE))
    step = 10 * int(np.ceil(span / 120))
    rings = {metres: metres * SIDE / span for metres in range(step, int(span) + 1, step)}
    views = sorted(scene.views, key=_driving_order)
    return Picture(
        worst, above, outlines, place(np.zeros(2)), rings, [_camera(view, marks) for view in views]
    )


def _marks(split: Split, worst: WorstSample) -> list[Mark]:
    """In the order of drawing, which has the mistakes on top."""
    ego_from_global, marks = np.linalg.inv(split.keyframes.global_from_ego[worst.sample]), []
    for kind in ("found", "right", "missed", "false"):
        boxes = getattr(worst.outcomes, kind)[::-1]
        corners = transform(ego_from_global, boxes.cuboids.corners())
        # A false box's rotation may be all zeros. Then only its centre is known.
        corners = np.where(
            np.isnan(corners), transform(ego_from_global, boxes.cuboids.centre)[:, None], corners
        )
        for label, score, own in zip(boxes.label, boxes.score.tolist(), corners, strict=True):
            marks.append(
                Mark(kind, split.classes.names[label], score if kind in ("right", "false") else None, own)
            )
    return marks


def _driving_order(view: View) -> tuple[bool, float]:
    """Those that look ahead from left to right, and then the others."""
    ahead, left = view.image_from_ego[2, :2]
    return ahead < 0, -left


def _camera(view: View, marks: list[Mark]) -> Panel:
    scale = _PIXELS * SIDE / view.image.shape[1]
    image = cv2.resize(view.image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    intrinsic = np.eye(3) if view.intrinsic is None else view.intrinsic
    camera_from_ego = np.linalg.inv(intrinsic) @ view.image_from_ego
    shrunk = resizing((scale, scale)) @ intrinsic
    outlines = []
    for mark in (mark for mark in marks if mark.kind in _COLOURS):
        starts, ends = mark.corners[np.transpose(_EDGES)]
        points = np.linspace(starts, ends, _EDGE_POINTS, axis=1)
        edges = (view.lens or Lens(())).project(transform(camera_from_ego, points), shrunk)
        if (seen := is_inside(edges, image.shape[1::-1])).any():
            steps = np.stack([edges[:, :-1], edges[:, 1:]], 2)[seen[:, :-1] | seen[:, 1:]]
            draw_lines(image, steps[np.isfinite(steps).all((1, 2))], _COLOURS[mark.kind])
            outlines.append((mark, edges[seen] / _PIXELS))
    height = len(image) / _PIXELS
    return Panel(view.name, height, _data_url(Image.fromarray(image), "jpeg"), _tags(outlines, height))


def _tags(outlines: list[tuple[Mark, np.ndarray]], height: float) -> list[Tag]:
    """Each box's score, above or else below it. One that would cover a more important one is left out."""
    tags, taken = [], list[tuple[np.ndarray, np.ndarray]]()
    for mark, path in reversed(outlines):
        if mark.score is not None:
            text = f"{mark.score:.2f}"
            half, low, high = _LETTER * (len(text), 1) / 2, path.min(0), path.max(0)
            for y in (low[1] - half[1], high[1] + half[1]):
                spot = np.clip([(low[0] + high[0]) / 2, y], half, (SIDE, height) - half)
                if not any((np.abs(spot - other) < half + its).all() for other, its in taken):
                    taken.append((spot, half))
                    tags.append(Tag(mark.kind, text, *spot.tolist()))
                    break
    return tags


def _cloud(points: np.ndarray) -> str:
    size = (round(_PIXELS * SIDE),) * 2
    pixels, image = (_PIXELS * points - 0.5).round(), np.zeros(size, bool)
    x, y = pixels[is_inside(pixels, size)].astype(int).T
    image[y, x] = True
    return _data_url(Image.fromarray(image), "png")


def _data_url(image: Image.Image, kind: str) -> str:
    image.save(content := io.BytesIO(), kind, quality=82, subsampling=0)
    return f"data:image/{kind};base64,{base64.b64encode(content.getvalue()).decode()}"
