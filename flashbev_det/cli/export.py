"""`flashbev export` writes a checkpoint's model as a file, with a description, a script and an example."""

import io
import json
import logging
from collections.abc import Sequence
from dataclasses import asdict
from hashlib import sha256
from importlib.resources import files
from pathlib import Path

import numpy as np

from flashbev_det.cli import written
from flashbev_det.cli.program import run_verb
from flashbev_det.core.batch import Detections, Frame, Tensors
from flashbev_det.core.device import allow_tf32
from flashbev_det.core.errors import require
from flashbev_det.core.files import replacing, replacing_together, write_file
from flashbev_det.core.geometry import radar
from flashbev_det.inference import Predictor
from flashbev_det.inference.export.capacities import MeasuredCapacities, measure_capacities, point_sensors
from flashbev_det.inference.export.examples import (
    USUAL_CAMERAS,
    FixedRig,
    chosen_rig,
    example_batch,
)
from flashbev_det.inference.export.exporter import (
    CALIBRATION,
    FILES,
    Checked,
    export_model,
    exported_ops,
)
from flashbev_det.parts.runner import describe_ops
from flashbev_det.settings.schema import Config
from flashbev_det.settings.verbs import Capacity, Export

log = logging.getLogger(__name__)

_SCRIPT = "run_model.py"
_EXAMPLE = "example.npz"
_LIDAR_KEYS = ("sweeps", "scan_columns", "scan_dtype")
_FRAMES = {  # The grid's frame is also that of the projections, the points and the boxes.
    "ego": "ego: x forward, y left, z up",
    "camera": "the first camera's, as x forward, y right, z down",
    "lidar": "the LiDAR's",
}
_COLUMNS = {"lidar": ("x", "y", "z", "intensity", "age"), "radar": radar.COLUMNS}
_BOXES = {
    "columns": ["x", "y", "z", "length", "width", "height", "yaw", "vx", "vy"],
    "units": "metres, radians, and metres a second over the ground",
    "position": "x, y and z are the centre's; the length lies along the yaw, which turns from +x to +y",
    "order": "by score, best first; then the unused slots, whose class is -1",
}


def main(settings: Export, output_dir: Path) -> None:
    device = "cpu" if settings.format == "onnx" else settings.device  # An ONNX file belongs to no device.
    options = {"trusted_targets": settings.trusted_targets, **vars(settings.model.head)}
    predictor = Predictor(settings.checkpoint, device=device, **options)
    model = predictor.model
    path = output_dir / FILES[settings.format]
    require(
        settings.format == "aoti" or not point_sensors(model),
        f"this model reads {' and '.join(point_sensors(model))} points, and only a camera model fits "
        "ONNX within TensorRT's limits: use format=aoti",
    )
    _refuse_idle_keys(settings, model.sensors)
    allow_tf32(False)
    rig = chosen_rig(predictor, settings)
    raw = rig.raw if rig else None
    capacities = measure_capacities(predictor, settings)

    def batch(number: int) -> Frame:
        points = capacities.batch(settings.batch_size, number) if capacities else Frame()
        return example_batch(predictor, settings, rig, points, seed=number)

    example = batch(0)
    second = batch(1)
    sites = capacities.sites if capacities else None
    if example.cameras:
        calibration = f"holds the calibration of {rig.source}" if rig else "takes their calibration too"
        images = ", ".join(raw.cameras) if raw else f"{example.cameras.images.shape[1]} images a frame"
        print(f"The file takes {images}{', as recorded' if raw else ''}, and {calibration}.")
    if capacities:
        rows = " and ".join(f"{rows:,} {sensor} points" for sensor, rows in capacities.points.items())
        print(f"The file has room for {rows} a frame.")
    print("Exporting, which takes a minute or more.", flush=True)
    with replacing_together(
        output_dir, written.EXPORT, [path.name, "model.json", _SCRIPT, _EXAMPLE]
    ) as folder:
        with replacing(folder / path.name) as partial:
            checked = export_model(model, settings.format, partial, example, second, bool(rig), sites, raw)
        description = {"file": path.name} | _description(predictor, settings, checked, rig)
        if capacities:
            description["room"] = _described_capacities(capacities, settings.room.margin)
        description["sha256"] = _write_companions(folder, checked)
        write_file(folder / "model.json", json.dumps(description, indent=2))
    difference = checked.difference
    print(
        f"On a second input it differs from the eager model by at most {difference.largest:.1e}; "
        f"{difference.unmatched} of their {difference.boxes} boxes have no match."
    )
    if rig or (capacities and len(capacities.frames.generated) < len(capacities.points)):
        print(f"{_EXAMPLE} holds that input, which is from your recordings.")
    print(f"Model: {path}\nTry it with: python {output_dir / _SCRIPT}")
    if model.box_head is not None and not difference.boxes:
        log.warning("The model found no box in that input, so boxes were not checked: give it real frames.")


def _refuse_idle_keys(settings: Export, sensors: Sequence[str]) -> None:
    data = settings.data
    room = settings.room
    has_cameras, has_lidar, has_radar = [sensor in sensors for sensor in ("cameras", "lidar", "radar")]
    has_points = has_lidar or has_radar
    may_fix = has_cameras and settings.fixed_rig
    idle = {
        "cameras": settings.cameras != USUAL_CAMERAS and not has_cameras,
        "frame": settings.frame and not (may_fix or has_points),
        **{f"data.{name}": not (may_fix or has_points) for name in data.as_samples().given()},
        "raw_images": not settings.raw_images and not has_cameras,
        "data.cameras": data.cameras and not may_fix,
        **{f"data.{name}": vars(data)[name] and not has_lidar for name in _LIDAR_KEYS},
        **{f"data.{name}": vars(data)[name] and not has_radar for name in ("radars", "radar_sweeps")},
        "room.margin": room.margin != Capacity.margin and not has_points,
        "room.samples": room.samples != Capacity.samples and not has_points,
        "room.lidar_points": room.lidar_points and not has_lidar,
        "room.radar_points": room.radar_points and not has_radar,
    }
    condition = "" if settings.fixed_rig else " with fixed_rig=false"
    for name, is_idle in idle.items():
        require(not is_idle, f"{name} has no effect on this model{condition}")


def _description(predictor: Predictor, settings: Export, checked: Checked, rig: FixedRig | None) -> Config:
    model = predictor.model
    data = settings.data.as_samples().over(predictor.settings)
    keys = ["pipeline", "image_size", "resize", "crop_top"] if "cameras" in model.sensors else ["pipeline"]
    keys += ["sweeps", "radar_sweeps", "point_rules"] if point_sensors(model) else []
    preprocessing = {key: getattr(data, key) for key in keys}
    if "radar" in model.sensors:
        preprocessing["radar_filters"] = data.radar_filters is not False
    fixed = {"cameras": rig.names, CALIBRATION: rig.cameras.image_from_grid.tolist()} if rig else None
    inputs = _shapes(checked.inputs)
    for name in rig.raw.cameras if rig and rig.raw else ():
        inputs[name]["layout"] = "batch, row, column, RGB; as recorded"
    for sensor in point_sensors(model):
        inputs[sensor] |= {"columns": _COLUMNS[sensor], "frame": _FRAMES[model.frame], "padding": "NaN"}
    outputs = _shapes(checked.outputs)
    for task in model.tasks.values():
        for name, meaning in task.describe_outputs().items():
            outputs.get(name, {}).update(meaning)
    return {
        "device": predictor.device.type,
        "inputs": inputs,
        "rig": fixed,
        "outputs": list(outputs),
        "output_details": outputs,
        **({"boxes": _BOXES} if set(Detections._fields) <= set(checked.outputs) else {}),
        "classes": predictor.classes.names,
        "grid": asdict(model.grid),
        "frame": _FRAMES[model.frame],
        "grid_follows": model.frame,
        "preprocessing": {key: value for key, value in preprocessing.items() if value is not None},
        "ops": describe_ops(exported_ops(settings.format, predictor.device), predictor.device),
        "check": asdict(checked.difference),
    }


def _shapes(tensors: Tensors) -> Config:
    return {
        name: {"shape": list(each.shape), "dtype": str(each.dtype).removeprefix("torch.")}
        for name, each in tensors.items()
    }


def _write_companions(folder: Path, checked: Checked) -> Config:
    """Write the script and the example, and give the digests by which a later export knows them."""
    example = io.BytesIO()
    arrays: dict = {name: each.numpy() for name, each in (checked.inputs | checked.outputs).items()}
    np.savez_compressed(example, **arrays)
    script = files("flashbev_det.inference.export").joinpath(_SCRIPT).read_bytes()
    contents = {_SCRIPT: script, _EXAMPLE: example.getvalue()}
    for name, content in contents.items():
        write_file(folder / name, content)
    return {name: sha256(content).hexdigest() for name, content in contents.items()}


def _described_capacities(capacities: MeasuredCapacities, margin: float) -> Config:
    frames = {"frames": capacities.frames.count, "generated": capacities.frames.generated}
    return {
        "points": capacities.points,
        "sites": capacities.sites,
        "margin": margin,
        "measured": asdict(capacities.measured) | frames,
    }


if __name__ == "__main__":
    run_verb("export")
