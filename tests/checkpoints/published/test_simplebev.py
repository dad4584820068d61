"""The imported SimpleBEV, from files in nuScenes' format on, against values from the published code."""

import json
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import data_settings, needs, read_json, run_cli, to_device
from nuscenes.utils import splits
from PIL import Image

from flashbev_det.checkpoints.files import read_checkpoint
from flashbev_det.data.dataset import collate
from flashbev_det.data.loader import NuScenesData
from flashbev_det.data.tables.index import CAMERAS
from flashbev_det.data.tables.root import open_dataset
from flashbev_det.parts import SimpleBEVTask
from flashbev_det.parts.build import build_model
from flashbev_det.settings.model import parts_of
from flashbev_det.settings.ops import Ops
from flashbev_ops import BEVGrid

pytestmark = pytest.mark.reference


@pytest.fixture(scope="module")
def spec(shared):
    spec = read_json(shared / "reference/simplebev.json")
    assert spec["cameras"][0] == CAMERAS[0]
    return spec


@pytest.fixture(scope="module")
def root(shared, spec, recipe, tmp_path_factory):
    """One keyframe with the seeded images, the rig and the boxes. Its ego frame is the global one."""
    root, tables = tmp_path_factory.mktemp("root"), defaultdict(list)
    still = {"rotation": [1, 0, 0, 0], "translation": [0, 0, 0]}
    for channel, rig in {"LIDAR_TOP": still, **spec["calibration"]}.items():
        if channel != "LIDAR_TOP":
            Image.fromarray(recipe.make_image(channel, spec["seed"])).save(root / f"{channel}.bmp")
        tables["sensor"].append({"token": channel, "channel": channel})
        tables["calibrated_sensor"].append({"token": channel, "sensor_token": channel, **rig})
        # The cameras' own ego poses must not matter.
        tables["ego_pose"].append({"token": channel, **still, "translation": [float(rig is not still), 0, 0]})
        tokens = dict.fromkeys(("token", "ego_pose_token", "calibrated_sensor_token"), channel)
        file = {"filename": f"{channel}.bmp", "width": 1600, "height": 900, "is_key_frame": True}
        tables["sample_data"].append({**tokens, **file, "sample_token": "one", "timestamp": 0, "prev": ""})
    boxes = np.load(shared / "reference/simplebev_labels.npz")
    columns = [boxes[name].tolist() for name in ("centre", "size_wlh", "rotation_wxyz", "visibility")]
    for number, (centre, size, rotation, visibility) in enumerate(zip(*columns, strict=True)):
        box = {"translation": centre, "size": size, "rotation": rotation, "visibility_token": str(visibility)}
        links = {
            "sample_token": "one",
            "instance_token": "one",
            "prev": "",
            "next": "",
            "attribute_tokens": [],
        }
        tables["sample_annotation"].append(
            {"token": str(number), "num_lidar_pts": 0, "num_radar_pts": 0, **box, **links}
        )
    tables["sample"] = [{"token": "one", "scene_token": "one", "timestamp": 0, "prev": ""}]
    tables["scene"] = [{"token": "one", "name": splits.val[0]}]
    tables["instance"] = [{"token": "one", "category_token": "one"}]
    tables["category"] = [{"token": "one", "name": "vehicle.emergency.police"}]
    (root / "v1.0-trainval").mkdir()
    for name, records in {**tables, "log": [], "attribute": []}.items():
        (root / f"v1.0-trainval/{name}.json").write_text(json.dumps(records))
    return root


@pytest.fixture(scope="module", params=["compress", "sum"])
def imported(request, seeded, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    torch.save(seeded(f"simplebev_{request.param}"), folder / "model.pth")
    run_cli("convert", f"source={folder}/model.pth", "model=simplebev", f"output_dir={folder}")
    return request.param, read_checkpoint(folder / "checkpoints/last.ckpt")


def model_and_batch(checkpoint, case, root):
    """With the case's sizes in place of the published ones."""
    config = json.loads(json.dumps(checkpoint.config))
    for _, node in parts_of(config["model"]):
        if node["_target_"].endswith("BEVGrid"):
            node["x"][2], node["z"][2], node["y"][2] = case["grid_zyx"]
    model = build_model(config["model"], pretrained=False).eval()
    checkpoint.load_into(model)
    settings = replace(checkpoint.data, image_size=case["image_hw"])
    return model, collate([NuScenesData(open_dataset(root, None), settings, model.needs()).val[0]])


def part(values, slices):
    """`slices` is text such as "[:, ::4]"."""
    axes = [
        [int(bound) if bound.strip() else None for bound in axis.split(":")]
        for axis in slices[1:-1].split(",")
    ]
    return values[tuple(slice(*axis) for axis in axes)].cpu()


@pytest.mark.parametrize("size", ["small", "full"])
@torch.no_grad()
def test_simplebev_outputs_and_losses(shared, spec, recipe, root, imported, size, host):
    (mode, checkpoint), case = imported, spec["cases"][size]
    golden = np.load(shared / f"reference/simplebev_{size}.npz")
    model, batch = model_and_batch(checkpoint, case, root)
    order = [CAMERAS.index(camera) for camera in spec["cameras"]]
    assert (
        recipe.checksum({"i": batch.frame.cameras.images[0, order].permute(0, 2, 3, 1).numpy()})
        == case["resized_images_crc32"]
    )

    seen, camera, task = {}, model.branches["camera"], model.tasks["masks"]
    parts = {"image_features": camera.encoder, "bev": camera.view, "segmentation": task.head}
    for name, module in {**parts, "center": task.centre, "offset": task.offset}.items():
        module.register_forward_hook(lambda _, __, output, name=name: seen.update({name: output[0]}))
    task.centre.register_forward_pre_hook(lambda _, inputs: seen.update(feat=task.embedding(*inputs)[0]))
    if mode == "compress":
        camera.view.compressor.register_forward_pre_hook(
            lambda _, inputs: seen.update(volume=inputs[0][0].transpose(1, 2))
        )
    losses = model.to(host).losses(to_device(batch, host), Ops())
    seen.update(image_features=seen["image_features"][0, order], center=seen["center"].sigmoid())

    for name, slices in case["slices"].items():
        if (name, mode) != ("volume", "sum"):  # Which the fused sum never builds.
            key = name if name in golden else f"{mode}_{name}"
            tolerance = {"image_features": 1e-4, "sum_bev": 1e-3}.get(key, 5e-4)
            np.testing.assert_allclose(
                part(seen[name], slices), golden[key], atol=tolerance, rtol=0, err_msg=key
            )
    if want := case.get(f"{mode}_metrics"):
        got = [losses["vehicle"], losses["centre"], losses["offset"], sum(losses.values())]
        names = ["ce_loss", "center_loss", "offset_loss", "total_loss"]
        assert [loss.item() for loss in got] == pytest.approx([want[name] for name in names], abs=1e-4)
        found, labels = seen["segmentation"].cpu() > 0, batch.targets["masks"]
        counts = [
            (cells & labels["valid"]).sum().item()
            for cells in (found & labels["masks"], found | labels["masks"])
        ]
        assert counts == pytest.approx([want["intersection"], want["union"]], abs=5)


def test_simplebev_evaluates_as_imported(cli, spec, root, imported, host, tmp_path):
    mode, checkpoint = imported
    settings = [f"data.root={root}", "data.num_workers=0", f"trainer.accelerator={host}"]
    cli("eval", f"checkpoint={checkpoint.path}", *settings, "output_dir=out")
    want, got = spec["cases"]["full"][f"{mode}_metrics"], read_json(tmp_path / "out/metrics.json")
    assert got["vehicle_iou"] == pytest.approx(want["intersection"] / want["union"], abs=10 / want["union"])
    assert "mean_ap" not in got and not (tmp_path / "out/results_nusc.json").exists()


def test_simplebev_labels(shared, root):
    golden, grid = (
        np.load(shared / "reference/simplebev_labels.npz"),
        BEVGrid((-50, 50, 200), (-50, 50, 200), (-4, 6, 8)),
    )
    settings, wanted = data_settings("experiment=simplebev"), needs(grid, "camera", m=SimpleBEVTask(grid, 1))
    labels = NuScenesData(open_dataset(root, None), settings, wanted).val[0].targets["m"]
    np.testing.assert_array_equal(labels["masks"][0], golden["segmentation"])
    np.testing.assert_array_equal(labels["valid"][0], golden["valid"])
    np.testing.assert_array_equal(labels["offset"], golden["offset"])
    np.testing.assert_allclose(labels["centre"], golden["center"], atol=1e-6, rtol=0)
