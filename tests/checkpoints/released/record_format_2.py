"""Writes the folder `format_2`. Run it only with the code of commit fcc06dd, the last to write that format.

PYTHONPATH=tests:tests/checkpoints/released python tests/checkpoints/released/record_format_2.py
"""

import io
import json
import os
import shutil
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import torch
from helpers import read_json, run_cli
from PIL import Image
from record import WORLD, coarse
from released_cases import (
    CASES_2,
    FOLDER_2,
    RUN,
    STEPS,
    YARD,
    dataset_of,
    evaluation,
    next_losses,
    prediction,
    stored,
    yard_contents,
)
from torch.utils._pytree import tree_map_only

RIG = """\
cameras:
  - name: bow
    intrinsic: [[60, 0, 48], [0, 60, 16], [0, 0, 1]]
    translation: [1.7, 0, 1.5]
    rotation: [0.5, -0.5, 0.5, -0.5]
lidar:
  name: roof
  translation: [1, 0, 2]
  rotation: [1, 0, 0, 0]
"""


def write_recordings(folder):
    """Write two scenes of three frames, in which the vehicle passes a forklift and a car that drives."""
    rng = np.random.default_rng(0)
    frames = ["frame,scene,split,timestamp,x,y,z,qw,qx,qy,qz"]
    boxes = ["frame,class,x,y,z,length,width,height,yaw,track"]
    for sensor in ("bow", "roof"):
        (folder / sensor).mkdir(parents=True)
    for number in range(6):
        scene, step = divmod(number, 3)
        seconds = 1_700_000_000 + 100 * scene + step / 2
        frames.append(f"{number},scene-000{scene + 1},{('train', 'val')[scene]},{seconds},{step},0,0,1,0,0,0")
        objects = {
            "forklift": (12 - step, scene - 4, 1.1, 3.2, 1.3, 2.2),
            "car": (16 + step, 3 + scene, 0.8, 4.4, 1.8, 1.6),
        }
        clouds = [rng.uniform((-20, -20, 0), (30, 20, 0.05), (150, 3))]
        for name, box in objects.items():
            boxes.append(f"{number},{name},{','.join(map(str, box))},0,{name}{scene}")
            clouds.append(box[:3] + rng.uniform(-0.5, 0.5, (40, 3)) * box[3:])
        points = np.concatenate(clouds) - (1, 0, 2)
        scan = np.column_stack([points, rng.uniform(0, 255, len(points))])
        np.save(folder / f"roof/{number}.npy", scan.astype(np.float32))
        image = rng.integers(256, size=(4, 12, 3), dtype=np.uint8).repeat(8, 0).repeat(8, 1)
        Image.fromarray(image).save(folder / f"bow/{number}.png")
    for name, lines in (("frames.csv", frames), ("boxes.csv", boxes), ("rig.yaml", [RIG])):
        (folder / name).write_text("\n".join(lines) + "\n")


def store_yard():
    """Store an import with its links followed, and a submission of its labels, each a little off."""
    write_recordings(Path("recordings"))
    run_cli("import", "source=recordings", "output_dir=yard")
    shutil.copytree("yard", YARD, ignore=shutil.ignore_patterns("import.png"))
    tables = YARD / "v1.0-trainval"
    names = {each["token"]: each["name"] for each in read_json(tables / "category.json")}
    classes = {each["token"]: names[each["category_token"]] for each in read_json(tables / "instance.json")}
    results = {}
    for number, label in enumerate(read_json(tables / "sample_annotation.json")):
        box = {key: label[key] for key in ("sample_token", "size", "rotation")}
        box["translation"] = np.add(label["translation"], (0.07 * number, 0, 0)).round(3).tolist()
        box["detection_name"] = classes[label["instance_token"]]
        box |= {"detection_score": 1 - number / 16, "velocity": [1, 0], "attribute_name": ""}
        results.setdefault(label["sample_token"], []).append(box)
    (FOLDER_2 / "yard_results.json").write_text(json.dumps({"meta": {}, "results": results}))


def store(name, settings, root):
    """Store a whole run's checkpoint, with coarse tensors, deflated, and with made-up absolute paths."""
    length = f"trainer.max_steps={STEPS + 2 * (name == 'resumed')}"
    run_cli("train", *settings, *RUN, f"data.root={root}", length, "output_dir=first")
    content = torch.load("first/checkpoints/last.ckpt", weights_only=True)
    content["flashbev"]["config"]["data"]["root"] = "/data/world"
    content = tree_map_only(str, lambda text: text.replace(str(Path.cwd()), "/runs"), content)
    torch.save(tree_map_only(torch.Tensor, coarse, content), plain := io.BytesIO())
    with zipfile.ZipFile(plain) as source, zipfile.ZipFile(stored(name), "w", zipfile.ZIP_DEFLATED) as target:
        for member in source.namelist():
            target.writestr(member, source.read(member))


def main():
    FOLDER_2.mkdir()
    world = Path(tempfile.mkdtemp())
    run_cli("generate", *WORLD, f"output_dir={world}")
    os.chdir(tempfile.mkdtemp())
    store_yard()
    outputs = {"yard": yard_contents()}
    for name, settings in CASES_2.items():
        os.chdir(tempfile.mkdtemp())
        store(name, settings, dataset_of(name, world))
        outputs[name] = {
            "evaluation": evaluation(name, world),
            "prediction": prediction(name, world),
            "next_losses": next_losses(name, world),
        }
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in outputs.items()]
    (FOLDER_2 / "outputs.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
