"""`flashbev export` writes a checkpoint's model as a file, and describes that in `model.json`."""

import json
import logging
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from flashbev_det.cli import written
from flashbev_det.cli.program import run_verb
from flashbev_det.core.batch import Frame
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
    export_model,
    exported_ops,
    named_inputs,
)
from flashbev_det.parts.runner import describe_ops
from flashbev_det.settings.schema import Config
from flashbev_det.settings.verbs import Capacity, Export

log = logging.getLogger(__name__)

_LIDAR_KEYS = ("sweeps", "scan_columns", "scan_dtype")
_FRAMES = {  # The grid's frame is also that of the projections, the points and the boxes.
    "ego": "ego: x forward, y left, z up",
    "camera": "the first camera's, as x forward, y right, z down",
    "lidar": "the LiDAR's",
}
_COLUMNS = {"lidar": ("x", "y", "z", "intensity", "age"), "radar": radar.COLUMNS}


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
    capacities = measure_capacities(predictor, settings)

    def batch(number: int) -> Frame:
        points = capacities.batch(settings.batch_size, number) if capacities else Frame()
        return example_batch(predictor, settings, rig, points, seed=number)

    example = batch(0)
    second = batch(1)
    sites = capacities.sites if capacities else None
    if example.cameras:
        calibration = f"holds the calibration of {rig.source}" if rig else "takes their calibration too"
        print(f"The file takes {example.cameras.images.shape[1]} images a frame, and {calibration}.")
    if capacities:
        rows = " and ".join(f"{rows:,} {sensor} points" for sensor, rows in capacities.points.items())
        print(f"The file has room for {rows} a frame.")
    print("Exporting, which takes a minute or more.", flush=True)
    with replacing_together(output_dir, written.EXPORT, [path.name, "model.json"]) as folder:
        with replacing(folder / path.name) as partial:
            outputs, difference = export_model(
                model, settings.format, partial, example, second, bool(rig), sites
            )
        description = _description(predictor, settings, example, outputs, rig) | {"check": asdict(difference)}
        if capacities:
            description["room"] = _described_capacities(capacities, settings.room.margin)
        write_file(folder / "model.json", json.dumps({"file": path.name} | description, indent=2))
    print(
        f"On a second input it differs from the eager model by at most {difference.largest:.1e}; "
        f"{difference.unmatched} of their {difference.boxes} boxes have no match.\nModel: {path}"
    )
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


def _description(
    predictor: Predictor, settings: Export, example: Frame, outputs: list[str], rig: FixedRig | None
) -> Config:
    model = predictor.model
    data = settings.data.as_samples().over(predictor.settings)
    keys = ["pipeline", "image_size", "resize", "crop_top"] if "cameras" in model.sensors else ["pipeline"]
    keys += ["sweeps", "radar_sweeps", "point_rules"] if point_sensors(model) else []
    preprocessing = {key: getattr(data, key) for key in keys}
    if "radar" in model.sensors:
        preprocessing["radar_filters"] = data.radar_filters is not False
    fixed = {"cameras": rig.names, CALIBRATION: rig.cameras.image_from_grid.tolist()} if rig else None
    inputs: Config = {
        name: {"shape": list(each.shape), "dtype": str(each.dtype).removeprefix("torch.")}
        for name, each in named_inputs(example, bool(rig)).items()
    }
    for sensor in point_sensors(model):
        inputs[sensor] |= {"columns": _COLUMNS[sensor], "frame": _FRAMES[model.frame], "padding": "NaN"}
    return {
        "inputs": inputs,
        "rig": fixed,
        "outputs": outputs,
        "classes": predictor.classes.names,
        "grid": asdict(model.grid),
        "frame": _FRAMES[model.frame],
        "preprocessing": {key: value for key, value in preprocessing.items() if value is not None},
        "ops": describe_ops(exported_ops(settings.format, predictor.device), predictor.device),
    }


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
