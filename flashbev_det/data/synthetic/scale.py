"""Benchmarks run on these tables and detections of random boxes, which are as large as nuScenes'."""

import json
import os
from collections import defaultdict
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import numpy as np
from PIL import Image

from flashbev_det.core.classes import NUSCENES, USUAL_ATTRIBUTES
from flashbev_det.core.files import replacing, write_file
from flashbev_det.data.synthetic.recording import as_jpeg
from flashbev_det.data.synthetic.scene import KINDS
from flashbev_det.data.synthetic.sensors import random_rig
from flashbev_det.data.synthetic.world import world_writer
from flashbev_det.data.tables.index import LIDAR, SYNTHETIC_VEHICLE
from flashbev_det.data.tables.labels import SPLITS
from flashbev_det.data.tables.origin import token
from flashbev_det.data.tables.writer import VERSION, pose_fields

_SAMPLES = {"train": 28_130, "val": 6_019}
_TRACKS = 35  # In a sample.
_DETECTIONS = 500
_RADARS = [f"RADAR_{number}" for number in range(5)]
_SHARES = np.array([42, 7.5, 1.2, 1.4, 2.1, 13, 1.1, 1, 19, 8.4])  # Of the classes, near nuScenes'.
_IMAGE = (64, 36)
_LOG_NAME = "n000-2020-09-13-12-26-40+0000"

Record = dict[str, Any]  # The values are of all JSON's types.
Tables = dict[str, list[Record]]


def write_scale_dataset(root: Path, share: float) -> None:
    """Write `share` of each split's scenes, and `results.json` for val. A camera has one tiny image."""
    scenes = {split: SPLITS[split][: max(1, round(share * len(SPLITS[split])))] for split in _SAMPLES}
    writer = world_writer(_RADARS)
    for name in chain.from_iterable(scenes.values()):
        writer.add("log", token(name, "log"))
    writer.write(root, json.dumps)

    # The scenes' own tables are too large to hold, so they replace the writer's as they are made.
    rng = np.random.default_rng(0)
    results: dict[str, msgspec.Raw] = {}
    with ExitStack() as stack:
        files: dict[str, BinaryIO] = {}
        for split, names in scenes.items():
            for number, name in enumerate(names):
                tables = _scene(name, (_SAMPLES[split] + number) // len(SPLITS[split]), rng)
                _link_images(root, tables["sample_data"])
                if split == "val":
                    results |= _detections(tables, rng)
                for table, records in tables.items():
                    separator = b"," if table in files else b"["
                    if table not in files:
                        partial = stack.enter_context(replacing(root / VERSION / f"{table}.json"))
                        files[table] = stack.enter_context(partial.open("wb"))
                        stack.callback(files[table].write, b"]")
                    files[table].write(separator + _lines(records))
    meta = {f"use_{name}": name == "lidar" for name in ("camera", "lidar", "radar", "map", "external")}
    write_file(root / "results.json", msgspec.json.encode({"meta": meta, "results": results}))


def _lines(records: list[Record]) -> bytes:
    """Encode records with a field to a line, as in the real tables, and without the list's brackets."""
    lines = msgspec.json.format(msgspec.json.encode(records), indent=1)
    return lines[1:-1].replace(b"  ", b"").replace(b"\n ", b"\n")


def _chain(key: object, records: list[Record]) -> list[Record]:
    """Give the records tokens, and link them in turn."""
    tokens = ["", *(token(key, number) for number in range(len(records))), ""]
    links = zip(records, tokens, tokens[1:], tokens[2:], strict=False)
    return [{"token": own, **record, "prev": before, "next": after} for record, before, own, after in links]


def _scene(name: str, frames: int, rng: np.random.Generator) -> Tables:
    start = 1_600_000_000_000_000 + int(name[-4:]) * 10**9
    origin = rng.uniform(200, 2000, 3) * (1, 1, 0)
    tables: Tables = defaultdict(list)
    tables["log"] = [{"token": token(name, "log"), "vehicle": SYNTHETIC_VEHICLE}]
    tables["scene"] = [{"token": token(name), "name": name, "log_token": token(name, "log")}]
    times = [start + 500_000 * frame for frame in range(frames)]
    samples = tables["sample"] = _chain(
        name, [{"timestamp": time, "scene_token": token(name)} for time in times]
    )
    tables["scene"][0].update(first_sample_token=samples[0]["token"], last_sample_token=samples[-1]["token"])

    lidar, *cameras = random_rig(_IMAGE[0], rng)
    sensors = {sensor.channel: sensor for sensor in (lidar, *cameras)} | dict.fromkeys(_RADARS, lidar)
    for channel, sensor in sensors.items():
        rig = {"sensor_token": token("sensor", channel), "camera_intrinsic": sensor.intrinsics.tolist()}
        tables["calibrated_sensor"].append(
            {"token": token(name, channel), **rig, **pose_fields(sensor.ego_from_sensor)}
        )
        rate = 10 if channel == LIDAR else 6  # Captures a sample.
        captures = []
        for number in range(frames * rate):
            is_key = number % rate == rate - 1
            time = start + 500_000 * (number + 1 - rate) // rate
            file = f"{'samples' if is_key else 'sweeps'}/{channel}/{_LOG_NAME}__{channel}__{time}"
            captures.append(
                {
                    "sample_token": samples[number // rate]["token"],
                    "ego_pose_token": token((name, channel), number),
                    "calibrated_sensor_token": token(name, channel),
                    "timestamp": time,
                    "fileformat": "pcd" if sensor is lidar else "jpg",
                    "is_key_frame": is_key,
                    "height": sensor.size[1],
                    "width": sensor.size[0],
                    "filename": file + (".pcd.bin" if sensor is lidar else ".jpg"),
                }
            )
        tables["sample_data"] += _chain((name, channel), captures)
    count = len(tables["sample_data"])
    spots = (origin + rng.normal(size=(count, 3)) * (1, 1, 0)).tolist()
    turns = _turns(count, rng)
    tables["ego_pose"] = [
        {"token": capture["token"], "timestamp": capture["timestamp"], "rotation": turn, "translation": spot}
        for capture, spot, turn in zip(tables["sample_data"], spots, turns, strict=True)
    ]

    for track, kind in enumerate(_kinds(_TRACKS, rng)):
        tables["instance"].append(
            {"token": token(name, "track", track), "category_token": token("category", KINDS[kind].category)}
        )
        path = (
            origin
            + rng.uniform(-40, 40, 3) * (1, 1, 0.02)
            + np.outer(range(frames), rng.normal(0, 0.2, 3) * (1, 1, 0))
        )
        attribute = USUAL_ATTRIBUTES[kind][0]
        visibility = str(rng.integers(1, 5))
        size = np.sort(rng.uniform(0.5, 5, 3))[[1, 2, 0]]  # Long and low, as cars are.
        fixed = {
            "instance_token": token(name, "track", track),
            "visibility_token": visibility,
            "attribute_tokens": [token("attribute", attribute)] if attribute else [],
            "size": size.round(3).tolist(),
            "rotation": _turns(1, rng)[0],
            "num_lidar_pts": int(rng.integers(50)),
            "num_radar_pts": 0,
        }
        boxes = [
            {"sample_token": sample["token"], "translation": spot, **fixed}
            for sample, spot in zip(samples, path.round(3).tolist(), strict=True)
        ]
        tables["sample_annotation"] += _chain((name, track), boxes)
    return tables


def _detections(tables: Tables, rng: np.random.Generator) -> dict[str, msgspec.Raw]:
    """Find each annotation twice, roughly, and add clutter with lower scores."""
    kind_of = {token("category", kind.category): name for name, kind in KINDS.items()}
    kinds = [kind_of[track["category_token"]] for track in tables["instance"]] * 2
    frames = len(tables["sample"])
    origin = tables["ego_pose"][0]["translation"]
    clutter = _DETECTIONS - 2 * _TRACKS
    results = {}
    for frame, sample in enumerate(tables["sample"]):
        near = [box["translation"] for box in tables["sample_annotation"][frame::frames]] * 2
        spots = np.vstack([rng.normal(near, 0.6), origin + rng.uniform(-40, 40, (clutter, 3)) * (1, 1, 0.02)])
        names = kinds + _kinds(clutter, rng)
        columns = {
            "sample_token": [sample["token"]] * _DETECTIONS,
            "translation": spots.tolist(),
            "size": rng.uniform(0.5, 5, (_DETECTIONS, 3)).tolist(),
            "rotation": _turns(_DETECTIONS, rng),
            "velocity": rng.normal(size=(_DETECTIONS, 2)).tolist(),
            "detection_name": names,
            "detection_score": rng.uniform(0, [1] * len(near) + [0.4] * clutter).tolist(),
            "attribute_name": [USUAL_ATTRIBUTES[name][n % 2] for n, name in enumerate(names)],
        }
        boxes = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        results[sample["token"]] = msgspec.Raw(msgspec.json.encode(boxes))
    return results


def _kinds(count: int, rng: np.random.Generator) -> list[str]:
    return rng.choice(NUSCENES.names, count, p=_SHARES / _SHARES.sum()).tolist()


def _turns(count: int, rng: np.random.Generator) -> list[list[float]]:
    """Draw nearly level quaternions, with every digit in use."""
    half_yaw = rng.uniform(-np.pi, np.pi, count)
    tilts = rng.normal(0, 0.01, (count, 2))
    turns = np.column_stack([np.cos(half_yaw), tilts, np.sin(half_yaw)])
    return (turns / np.linalg.norm(turns, axis=1, keepdims=True)).tolist()


def _link_images(root: Path, captures: list[Record]) -> None:
    for capture in captures:
        if capture["is_key_frame"] and capture["width"]:
            path = root / capture["filename"]
            original = path.with_name("original.jpg")
            if not original.exists():
                path.parent.mkdir(parents=True)
                write_file(original, as_jpeg(Image.effect_noise(_IMAGE, 50).convert("RGB")))
            os.link(original, path)
