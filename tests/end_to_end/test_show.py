"""`flashbev show`: identities in a scene, and training samples as a model gets them."""

import re
from pathlib import Path

import numpy as np
import pytest
from helpers import TINY, TINY_SIMPLEBEV, TINY_VOXELNEXT, train_settings
from nuscenes import NuScenes
from PIL import Image
from scored_boxes import car, dataset

from flashbev_det.core.geometry.frames import transform
from flashbev_det.data.loader import NuScenesData
from flashbev_det.data.tables.root import open_dataset
from flashbev_det.parts.build import build_model
from flashbev_det.settings.schema import keys_of
from flashbev_det.settings.verbs import ShowTraining
from flashbev_det.viz.frame_writer import FrameWriter


@pytest.fixture
def show(cli, world, monkeypatch):
    """Runs the verb, and returns the scenes that it drew."""
    scenes = []
    add = FrameWriter.add
    monkeypatch.setattr(FrameWriter, "add", lambda writer, scene: scenes.append(scene) or add(writer, scene))

    def show(*overrides):
        scenes.clear()
        cli("show", f"data.root={world}", "video=null", *overrides)
        return list(scenes)

    return show


def first_items(world, count, *overrides):
    """What a training run starts with."""
    run = train_settings(*overrides)
    needs = build_model(run.model, pretrained=False).needs()
    epochs = NuScenesData(open_dataset(world, None), run.data, needs, run.seed).epochs
    return [epochs[position] for position in range(count)]


def test_an_object_keeps_its_number_through_a_scene(show, world):
    tables = NuScenes("v1.0-trainval", str(world), verbose=False)
    pairs = []
    for scene in show("data.scene=scene-0003"):
        labels = [
            tables.get("sample_annotation", each)
            for each in tables.get("sample", scene.title.split()[-1])["anns"]
        ]
        pairs += zip([label["instance_token"] for label in labels], scene.labelled.tags, strict=True)
    instances, numbers = map(set, zip(*pairs, strict=True))
    assert len(pairs) > len(set(pairs)) == len(instances) and numbers == set(range(1, len(instances) + 1))
    assert not show()[0].labelled.tags


def test_an_imported_scene_plays_at_its_own_rate_and_shows_its_farthest_label(cli, show):
    dataset(cli, [car(10, 0), car(80, 0, frame=1)], rate=10)
    scenes = show("data.root=data", "data.scene=s0", "video=gif", "output_dir=out")
    assert [scene.radius for scene in scenes] == [90, 90]
    assert Image.open(Path("out/scene.gif")).info["duration"] == 100


def test_camera_samples_are_those_of_training(show, world, tmp_path):
    run = [*TINY, "seed=3", "data.batch_size=2", "data.balance=true", "data.augmentation.image_rotation=20"]
    for scene, item in zip(show(*run, "output_dir=out"), first_items(world, 2, *run), strict=True):
        cameras = item.frame.cameras
        boxes = item.targets["boxes"]["boxes"].numpy()
        np.testing.assert_equal(
            [view.image for view in scene.views], cameras.images.permute(0, 2, 3, 1).numpy()
        )
        np.testing.assert_allclose(
            [v.image_from_ego for v in scene.views], cameras.image_from_grid, atol=1e-5
        )
        apart = np.abs(boxes[:, None, :6] - scene.labelled.cuboids.flat()[:, :6]).max(2)
        assert len(boxes) and apart.min(1).max() < 1e-4 and scene.points is None
    assert Image.open(tmp_path / "out/001.png").width == 1440


def test_labels_stay_on_their_objects_through_flips_that_the_model_undoes(show, world):
    token = open_dataset(world, None).keyframes.token[0]
    fixed = ["data.augmentation.image_zoom=0", "data.augmentation.image_shift=0", f"data.sample={token}"]
    [plain] = show(*TINY_SIMPLEBEV, *fixed, "data.augment=false")
    flips = set()
    assert all(np.linalg.det(view.image_from_ego[:, :3]) > 0 for view in plain.views)
    assert all(view.image_from_ego[1, 2] < 0 for view in plain.views)  # Up in the picture is up in the world.
    for scene in show(*TINY_SIMPLEBEV, *fixed, "samples=4"):
        for view, original in zip(scene.views, plain.views, strict=True):
            got, want = [
                transform(each.image_from_ego, own.labelled.cuboids.centre)
                for each, own in ((view, scene), (original, plain))
            ]
            if mirrored := not np.array_equal(view.image, original.image):
                np.testing.assert_equal(view.image, original.image[:, ::-1])
                want[:, 0] = 63 * want[:, 2] - want[:, 0]
            np.testing.assert_allclose(got, want, atol=0.01)
            flips.add((mirrored, np.linalg.det(scene.labelled.cuboids.axes[0]) < 0))
    assert len(flips) == 4


def test_pasted_objects_are_tagged_and_hold_their_points(show, world):
    run = [*TINY_VOXELNEXT, "data.num_workers=0", "data.augmentation.paste=4"]
    [scene] = show(*run, "samples=1")
    [item] = first_items(world, 1, *run)
    x, y, z = item.frame.lidar[:, :3].numpy().T  # This LiDAR's x points to the right.
    np.testing.assert_allclose(scene.points, np.column_stack([y, -x, z]), atol=1e-4)
    pasted = np.array([tag == "pasted" for tag in scene.labelled.tags])
    recorded = show(*run, "samples=1", "data.augmentation.paste=0")[0].labelled
    assert pasted.sum() == len(pasted) - len(recorded.labels) > 0 and not any(recorded.tags)
    assert scene.labelled.cuboids[pasted].contain(scene.points).sum(1).min() >= 5


def test_a_training_scene_is_drawn_in_order(show):
    titles = [[s.title for s in show("data.scene=scene-0002", *more)] for more in ([], TINY)]
    assert titles[1] == [f"{title}, as in training" for title in titles[0]]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("experiment=demo optimizer.lr=1", "there is no key optimizer"),
        ("experiment=demo ops=tensorized", "there is no key ops"),
        ("experiment=demo +model.head.treshold=1", "there is no key model.head.treshold"),
        ("data.augmentation.bev_flp=true", "the nearest is data.augmentation.bev_flip"),
        ("experimnt=demo", "the nearest is experiment"),
        ("experiment=demo data.split=val", "set data.train_split"),
        ("experiment=demo data.scene=scene-0003", "the training split train has no scene scene-0003"),
        ("experiment=demo data.augmentation.paste=2", "no effect without a LiDAR branch"),
        ("experiment=demo samples=0", "samples must be from 1 to 1000"),
    ],
)
def test_a_mistake_is_named(show, command, message):
    with pytest.raises(SystemExit, match=message):
        show(*command.split())


def test_help_lists_the_keys_of_training_samples(cli, capsys):
    with pytest.raises(SystemExit):
        cli("show", "experiment=demo", "--help", "all")
    listed = set(re.findall(r"^([\w.]+)=\S+  +\S.{10,}$", capsys.readouterr().out, re.MULTILINE))
    assert {name for name in listed if not name.startswith("model.")} == {
        "output_dir",
        *dict(keys_of(ShowTraining)),
    }
