"""Small imported datasets, and submission files for them."""

import json
from pathlib import Path

import numpy as np
from helpers import read_json

UTM = np.array([690_000.0, 5_334_000, 0, 0, 0, 0, 0])
SECTOR = {"bearing": [-45, 45]}


def car(x, y, frame=0, name="car", score=1.0):
    return frame, name, np.array([x, y, 0.8, 4, 1.8, 1.5, 0.3]), score


def dataset(cli, labels, labelled="all", origin=0 * UTM, tracks=False, scene_length=2, rate=2):
    """Import the labels as val. A frame for training has a car and a bus."""
    frames = 1 + max(label[0] for label in labels)
    Path("source/roof").mkdir(parents=True)
    rig = {
        "lidar": {"name": "roof", "translation": [0, 0, 2], "rotation": [1, 0, 0, 0]},
        "labelled": labelled,
    }
    Path("source/rig.yaml").write_text(json.dumps(rig))
    rows = ["frame,scene,split,timestamp,x,y,z,qw,qx,qy,qz"]
    for frame in range(frames + 1):  # No point hits a box.
        np.save(
            f"source/roof/{frame}.npy", np.random.default_rng(0).uniform(-1, 1, (200, 4)) * [20, 20, 0.1, 0]
        )
        scene = "last,train" if frame == frames else f"s{frame // scene_length},val"
        rows.append(f"{frame},{scene},{frame / rate},{origin[0]},{origin[1]},0,1,0,0,0")
    Path("source/frames.csv").write_text("\n".join(rows))
    rows = ["frame,class,x,y,z,length,width,height,yaw,track"]
    for frame, name, box, _ in [*labels, car(9, 0, frames), car(19, 0, frames, "bus")]:
        rows.append(
            ",".join(map(str, [frame, name, *box, round(box[1]) if tracks and frame < frames else ""]))
        )
    Path("source/boxes.csv").write_text("\n".join(rows))
    cli("import", "source=source", "output_dir=data")
    return frames


def submit(boxes, frames, origin=0 * UTM, file="results.json", **others):
    results = {str(frame): [] for frame in range(frames)}
    for frame, name, box, score in boxes:
        x, y, z, length, width, height, yaw = box + origin
        entry = {"translation": [x, y, z], "size": [width, length, height], "velocity": [0, 0], **others}
        entry |= {"rotation": [np.cos(yaw / 2), 0, 0, np.sin(yaw / 2)], "attribute_name": ""}
        entry |= {"tracking_name": name, "tracking_score": score, "tracking_id": round(box[1])}
        results[str(frame)].append(entry | {"detection_name": name, "detection_score": score})
    Path(file).write_text(json.dumps({"results": results}))


def scores(cli, *overrides):
    cli("score", "results=results.json", "data.root=data", "output_dir=out", *overrides)
    return read_json(Path("out/metrics.json"))


def traffic(seed, frames=6):
    """Labels in a crowd on both sides of the sector's edge and of 50 m, and up to three boxes on each."""
    rng = np.random.default_rng(seed)
    labels = []
    found = []
    for frame in range(frames):
        for _ in range(25):
            name, size = [("car", (4, 1.8, 1.5)), ("tug", (1.5, 1, 2))][rng.integers(2)]
            box = np.array([*rng.normal([35, 33, 1], [5, 5, 0.2]), *size, rng.uniform(-3, 3)])
            labels.append((frame, name, box, 1.0))
            for _ in range(rng.integers(4)):
                error = rng.normal(0, [0.5, 0.5, 0.2, 0.1, 0.1, 0.1, 0.2]) * rng.choice([0.3, 1])
                found.append((frame, name, box + error, int(rng.integers(1, 30)) / 30))
        found.append((frame, "car", np.array([30, 10, 1, 900, 700, 2, 0]), 0.5))
    return labels, found
