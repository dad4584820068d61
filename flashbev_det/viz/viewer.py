"""Scenes are written as a recording for Rerun's 3D viewer. Nothing is started, and nothing is sent anywhere.

    world/ego                 the vehicle's pose; all below it is in the ego frame
    world/ego/lidar, radar    points
    world/ego/cameras/NAME    a frustum with its image
    world/ego/labels, predictions
    world/ego/masks/NAME
    world/ego/map, occupancy  and any other class map, predicted and labelled
    world/tracks              the paths that objects have lately taken
    frame                     the frame's name

This module needs the extra `rerun`, so `frame_writer` imports it only on demand.
"""

import io
import os
import shutil
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import numpy as np
import rerun as rr
import rerun.blueprint as rrb
from matplotlib import colormaps
from PIL import Image
from scipy.linalg import rq

from flashbev_det.core.errors import require
from flashbev_det.core.files import replacing
from flashbev_det.core.geometry.frames import affine, quaternions, transform
from flashbev_det.core.geometry.lens import view_names
from flashbev_det.data.sensors.camera import pinhole_images
from flashbev_det.viz.marks import MARK
from flashbev_det.viz.scene import ClassMap, Moment, Objects, Scene, View
from flashbev_det.viz.style import BACKGROUND, LABEL, RADAR, Colour, class_colour, tag_colour
from flashbev_det.viz.video import USUAL_RATE

TIMELINE = "time"

_EGO = "world/ego"
_TRAIL = 5.0  # Seconds for which a track's path is shown.
_HEIGHTS = (-1.0, 4.0)  # Metres: the ends of the points' colours.
_FRUSTUM = 1.0  # Metres from a camera to its image.
_MASK_HEIGHT = 0.02  # Metres above the ground, and between two masks.
_MASK_OPACITY = 0.5  # At 1, Rerun would draw the empty cells black.
_PREDICTED_MASK = (64, 190, 255)
_JPEG_QUALITY = 90
_CHUNK_BYTES = 2**21

Entities = dict[str, list[rr.AsComponents]]  # What one frame shows, by its path.


@contextmanager
def viewer_file(path: Path) -> Iterator["ViewerFile"]:
    """Give a recording to add scenes to, which is at `path` once the block has ended."""
    # Rerun keeps an index of the chunks that it has written, which stays small if they are large.
    chunks = rr.ChunkBatcherConfig(flush_tick=timedelta(minutes=1), flush_num_bytes=_CHUNK_BYTES)
    stream = rr.RecordingStream(MARK, batcher_config=chunks)
    require(
        rr.is_enabled(stream), "rerun=true cannot write its file while the variable RERUN switches that off"
    )
    stream.set_log_time_enabled(False)
    stream.set_log_tick_enabled(False)
    # Rerun waits for ever after a write has failed, as on a full disk. So it gets a pipe, and we write.
    with replacing(path) as partial, ThreadPoolExecutor(1) as thread:
        source, sink = os.pipe()
        copied = thread.submit(_copy, source, partial)
        try:
            stream.save(f"/dev/fd/{sink}")
            yield ViewerFile(stream)
        finally:
            stream.disconnect()
            os.close(sink)
        copied.result()


def _copy(source: int, path: Path) -> None:
    """Copy from a pipe into a file. The pipe is read to its end even if the file cannot be written."""
    with open(source, "rb") as pipe:
        try:
            with path.open("wb") as file:
                shutil.copyfileobj(pipe, file)
        finally:
            while pipe.read(2**20):
                pass


class ViewerFile:
    """Scenes follow each other on one timeline at their recorded pace."""

    def __init__(self, stream: rr.RecordingStream) -> None:
        self._stream = stream
        self._seconds = -1 / USUAL_RATE  # On the timeline.
        self._moment: Moment | None = None  # Of the scene before.
        self._world_from_global = np.eye(4)
        self._trails: dict[int, deque[tuple[float, np.ndarray]]] = {}  # By track: its times and places.
        self._shown: set[str] = set()
        self._cameras: dict[str, str] = {}  # The name of each camera so far, by its path.
        stream.log("world", rr.ViewCoordinates.FLU, static=True)

    def add(self, scene: Scene) -> None:
        is_first = not self._shown
        world_from_ego = self._advance(scene.moment)
        cameras = dict(_cameras(scene.views))
        entities: Entities = {
            "frame": [rr.TextDocument(scene.title)],
            _EGO: [_pose(world_from_ego)],
            **_points(scene),
            **{path: parts for path, (_, parts) in cameras.items()},
            **_boxes(scene),
            **_masks(scene),
            **{_path(each.name, each.kind): _class_map(each) for each in scene.class_maps},
            **self._tracks(scene, world_from_ego),
        }
        if is_first or cameras.keys() - self._cameras.keys():
            self._cameras |= {path: name for path, (name, _) in cameras.items()}
            self._stream.send_blueprint(_layout(scene, self._cameras))

        self._stream.set_time(TIMELINE, duration=self._seconds)
        for path in self._shown - entities.keys():  # Else a dropped image, say, would stay on show.
            self._stream.log(path, rr.Clear(recursive=False))
        for path, parts in entities.items():
            self._stream.log(path, *parts, strict=True)
        self._shown = set(entities)

    def _advance(self, now: Moment | None) -> np.ndarray:
        """Move on to a scene's time, and return its `world_from_ego` (4, 4)."""
        before = self._moment
        self._moment = now
        if now and before and now.log == before.log and now.seconds > before.seconds:
            self._seconds += now.seconds - before.seconds
        else:
            self._seconds += 1 / USUAL_RATE
            self._trails.clear()
            # A log starts at the origin, since the viewer's float32 cannot hold a map's coordinates.
            self._world_from_global = affine(np.eye(3), -now.global_from_ego[:3, 3] if now else 0)
        return self._world_from_global @ now.global_from_ego if now else np.eye(4)

    def _tracks(self, scene: Scene, world_from_ego: np.ndarray) -> Entities:
        """Extend the trails by the predictions, or else by the labels, and forget what is old."""
        objects = scene.labelled if scene.predicted is None else scene.predicted
        if objects is not None and scene.moment is not None:
            places = transform(world_from_ego, objects.cuboids.centre)
            for tag, place in zip(objects.tags, places, strict=False):
                if isinstance(tag, int):
                    self._trails.setdefault(tag, deque()).append((self._seconds, place))
        for track, trail in list(self._trails.items()):
            while trail and trail[0][0] < self._seconds - _TRAIL:
                trail.popleft()
            if not trail:
                del self._trails[track]
        paths = {track: [place for _, place in own] for track, own in self._trails.items() if len(own) > 1}
        if not paths:
            return {}
        lines = rr.LineStrips3D(
            list(map(np.array, paths.values())), colors=list(map(tag_colour, paths)), radii=_on_screen(1)
        )
        return {"world/tracks": [lines]}


def _layout(scene: Scene, cameras: dict[str, str]) -> rrb.Blueprint:
    """Lay out a view that follows the vehicle, and beside it each camera with the boxes in its image."""
    eye = rrb.EyeControls3D(
        position=scene.radius * np.array([-0.55, 0, 0.5]),
        look_target=(0.15 * scene.radius, 0, 0),
        eye_up=(0, 0, 1),
    )
    # A class map's labels would cover its prediction, so they start hidden.
    covering = [_path(each.name, each.kind) for each in scene.class_maps if each.kind == "labelled"]
    space = rrb.Spatial3DView(
        name="3D",
        origin=_EGO,
        contents="world/**",
        background=BACKGROUND,
        eye_controls=eye,
        overrides={path: rrb.EntityBehavior(visible=False) for path in covering},
    )
    # As in the pictures, points check the calibration unless there are predictions to look at.
    overlaid = ["labels", "predictions", *(["lidar", "radar"] if scene.predicted is None else [])]
    images = [
        rrb.Spatial2DView(name=name, origin=path, contents=[path, *(f"{_EGO}/{each}" for each in overlaid)])
        for path, name in cameras.items()
    ]
    title = rrb.TextDocumentView(name="Frame", origin="frame", titlebar=False)
    left = rrb.Vertical(space, title, row_shares=[18, 1])
    right = rrb.Grid(*images, grid_columns=1 + (len(images) > 3))
    return rrb.Blueprint(
        rrb.Horizontal(left, right, column_shares=[5, 4]) if images else left,
        rrb.TimePanel(state="collapsed", timeline=TIMELINE),
        collapse_panels=True,
    )


def _points(scene: Scene) -> Entities:
    entities: Entities = {}
    if scene.points is not None:
        shades = np.interp(scene.points[:, 2], _HEIGHTS, (0.1, 1))
        colours = colormaps["viridis"](shades, bytes=True)
        entities[f"{_EGO}/lidar"] = [rr.Points3D(scene.points[:, :3], colors=colours, radii=_on_screen(0.8))]
    if scene.radar is not None:
        entities[f"{_EGO}/radar"] = [rr.Points3D(scene.radar[:, :3], colors=RADAR, radii=_on_screen(1.5))]
    return entities


def _cameras(views: list[View]) -> Iterator[tuple[str, tuple[str, list[rr.AsComponents]]]]:
    """Yield each image's path, name and parts. Rerun knows no lenses, so it gets the pinhole views."""
    for view in views:
        ideal = [(view.image, view.image_from_ego)]
        if view.lens and view.intrinsic is not None:
            camera_from_ego = np.linalg.inv(view.intrinsic) @ view.image_from_ego
            ideal = [
                (pixels, intrinsic @ camera_from_view.T @ camera_from_ego)
                for pixels, intrinsic, camera_from_view in pinhole_images(
                    Image.fromarray(view.image), view.intrinsic, view.lens
                )
            ]
        for name, (pixels, projection) in zip(view_names([view.name], [view.lens]), ideal, strict=True):
            yield _path("cameras", name), (name, _camera(pixels, projection))


def _camera(pixels: np.ndarray, image_from_ego: np.ndarray) -> list[rr.AsComponents]:
    """Give an image with the pose and the intrinsic that its projection (3, 4) is the product of."""
    intrinsic, camera_axes = rq(image_from_ego[:, :3])
    signs = np.sign(intrinsic.diagonal())
    intrinsic = intrinsic * signs / abs(intrinsic[2, 2])
    position = -np.linalg.solve(image_from_ego[:, :3], image_from_ego[:, 3])
    intrinsic[:2, 2] += 0.5  # Rerun's pixels have their corners at integers, and ours their centres.
    Image.fromarray(pixels).save(content := io.BytesIO(), "JPEG", quality=_JPEG_QUALITY)
    return [
        _pose(affine(camera_axes.T * signs, position)),
        rr.Pinhole(
            image_from_camera=intrinsic, resolution=pixels.shape[1::-1], image_plane_distance=_FRUSTUM
        ),
        rr.EncodedImage(contents=content.getvalue(), media_type="image/jpeg"),
    ]


def _boxes(scene: Scene) -> Entities:
    """Give the boxes in their classes' colours. Beside predictions, the labels are white."""
    entities: Entities = {}
    for kind, objects in (("labels", scene.labelled), ("predictions", scene.predicted)):
        if objects is not None and len(objects.labels):
            is_plain = kind == "labels" and scene.predicted is not None
            colours = [LABEL if is_plain else class_colour(label) for label in objects.labels]
            entities[f"{_EGO}/{kind}"] = _outlines(objects, scene.classes, colours)
    return entities


def _outlines(objects: Objects, classes: tuple[str, ...], colours: list[Colour]) -> list[rr.AsComponents]:
    """Give boxes that are named when pointed at, each with a line from its roof's middle to its front."""
    cuboids = objects.cuboids
    names = [classes[label] for label in objects.labels]
    for row, tag in enumerate(objects.tags):
        names[row] += "" if tag is None else f" {tag}"
    for row, score in enumerate(objects.scores):
        names[row] += f" ({score:.2f})"
    axes = cuboids.axes.copy()
    axes[:, :, 1] *= np.sign(np.linalg.det(axes))[:, None]  # A mirrored box has no quaternion.
    roofs = cuboids.corners()[:, :4]
    headings = np.stack([roofs.mean(1), roofs[:, [0, 3]].mean(1)], axis=1)
    return [
        rr.Boxes3D(
            centers=cuboids.centre,
            sizes=cuboids.size,
            quaternions=np.roll(quaternions(axes), -1, axis=1),
            colors=colours,
            radii=_on_screen(0.7),
            fill_mode="MajorWireframe",
            labels=names,
            show_labels=False,
        ),
        rr.LineStrips3D(headings, colors=colours, radii=_on_screen(0.7)),
    ]


def _masks(scene: Scene) -> Entities:
    kinds = (("labelled", scene.labelled_masks, LABEL), ("predicted", scene.predicted_masks, _PREDICTED_MASK))
    entities: Entities = {}
    for kind, masks, colour in kinds:
        for name, mask in masks.items():
            colours = np.empty((*mask.values.shape, 4), np.uint8)
            colours[..., :3] = colour
            colours[..., 3] = (255 * mask.values).round()  # The likelier a cell, the more opaque it is.
            height = _MASK_HEIGHT * (1 + len(entities))
            entities[_path(f"masks/{kind}", name)] = _sheet(colours, mask.ego_from_cell, height)
    return entities


def _class_map(voxels: ClassMap) -> list[rr.AsComponents]:
    colours = voxels.colours
    if colours.shape[2] == 1:
        return _sheet(colours[:, :, 0], voxels.ego_from_voxel[:2, [0, 1, 3]], 0)
    is_filled = colours[..., 3] > 0
    grid = rr.VoxelGridMap(
        np.argwhere(is_filled), (1, 1, 1), colors=colours[is_filled], translation=(-0.5, -0.5, -0.5)
    )
    return [_pose(voxels.ego_from_voxel), grid]


def _sheet(colours: np.ndarray, ego_from_cell: np.ndarray, height: float) -> list[rr.AsComponents]:
    """Give the RGBA colours (X, Y, 4) of cells as a level sheet."""
    pixels = colours.transpose(1, 0, 2)[::-1]  # Rerun's first row is that of the highest y.
    ego_from_sheet = np.eye(4)
    ego_from_sheet[:2, :2] = ego_from_cell[:, :2]
    ego_from_sheet[:3, 3] = (*ego_from_cell @ (-0.5, -0.5, 1), height)
    layout = rr.components.ImageFormat(
        width=pixels.shape[1], height=pixels.shape[0], color_model="RGBA", channel_datatype="U8"
    )
    sheet = rr.GridMap(data=pixels.tobytes(), format=layout, cell_size=1, opacity=_MASK_OPACITY)
    return [_pose(ego_from_sheet), sheet]


def _pose(parent_from_child: np.ndarray) -> rr.Transform3D:
    return rr.Transform3D(translation=parent_from_child[:3, 3], mat3x3=parent_from_child[:3, :3])


def _path(group: str, name: str) -> str:
    """Give the path of something that a user has named, perhaps with spaces or slashes."""
    return f"{_EGO}/{group}/{rr.escape_entity_path_part(name)}"


def _on_screen(radius: float) -> float:
    """Give a radius in the screen's points, which Rerun tells from one in metres by its sign."""
    return -radius
