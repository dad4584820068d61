import logging
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import PILLARS, TINY, TINY_SIMPLEBEV, give_every_branch_a_say, read_json, train_settings

from flashbev_det.core.batch import Detections, Prediction, map_tensors
from flashbev_det.core.errors import UserError
from flashbev_det.core.geometry.boxes import Cuboids
from flashbev_det.core.geometry.mirror import Mirror
from flashbev_det.data import dataset as datasets
from flashbev_det.data.building import build_dataset
from flashbev_det.data.dataset import collate
from flashbev_det.data.tables.root import open_dataset
from flashbev_det.models.heads.fusion import fuse_boxes
from flashbev_det.parts.build import build_model
from flashbev_det.parts.mirroring import MirroredRunner, choose_mirrors
from flashbev_det.parts.runner import Runner
from flashbev_det.settings.data import Augmentation
from flashbev_det.settings.ops import Ops

FLIPS = ["data.augmentation.image_flip=true", "data.augmentation.flip_together=true"]
EVERYTHING = [*PILLARS, *FLIPS, "model/time=aligned", "model/depth=bins", "model/attributes=learned"]
EVERYTHING += ["model.head.score_threshold=0.001", "model.head.rows=40"]
CAR = [10.0, 5.0, 1.0, 4.0, 2.0, 1.5, 0.3, 2.0, 1.0]


def built(world, *overrides):
    settings = train_settings(*overrides)
    model = build_model(settings.model, pretrained=False)
    plain = build_dataset(open_dataset(world, None), settings.data, model.needs(), "train")
    return model, settings.data, plain


@pytest.fixture(scope="module")
def everything(world):
    torch.manual_seed(0)
    model, data, dataset = built(world, *EVERYTHING)
    give_every_branch_a_say(model, collate([dataset[0], dataset[1]]).frame)
    return model.eval().requires_grad_(False), data, dataset


def only_flips(world, model, data):
    names = "image_flip", "bev_flip", "flip_together", "undo_flips"
    ranges = Augmentation(**{name: getattr(data.augmentation, name) for name in names})
    settings = replace(data, augmentation=ranges)
    return build_dataset(open_dataset(world, None), settings, model.needs(), "train", augment=True)


def given_frames(model, data, frame):
    """What the model gets in each mirror."""
    frames = []
    runner = MirroredRunner(lambda each: frames.append(each) or Prediction(), model, Ops(), data)
    runner._merged = lambda _: Prediction()
    runner(frame)
    return dict(zip(runner.mirrors, frames, strict=True))


def assert_same_sensors(got, want):
    torch.testing.assert_close(got.cameras.images, want.cameras.images, atol=1, rtol=0)
    torch.testing.assert_close(
        got.cameras.image_from_grid, want.cameras.image_from_grid, atol=1e-3, rtol=1e-5
    )
    torch.testing.assert_close(got.motion, want.motion, atol=1e-5, rtol=0)
    for own, other in (got.lidar, want.lidar), (got.radar, want.radar):
        if other is not None:  # Training shuffles the points.
            assert own.shape == other.shape
            assert len(other[0])
            exact = "donot_use_mm_for_euclid_dist"
            assert torch.cdist(own[0, :300], other[0], compute_mode=exact).amin(1).max() < 1e-3
    for own, other in zip(got.past, want.past, strict=True):
        assert_same_sensors(own, other)


def test_every_sensor_is_mirrored_as_in_training(world, everything, monkeypatch):
    model, data, plain = everything
    frames = given_frames(model, data, collate([plain[1]]).frame)
    assert len(frames) == 4
    training = only_flips(world, model, data)
    for mirror, got in frames.items():
        warp = np.diag([1 - 2 * mirror.x, 1 - 2 * mirror.y, 1.0, 1.0])
        monkeypatch.setattr(datasets, "random_world_warp", lambda *_, warp=warp: warp)
        assert got.past
        assert_same_sensors(got, collate([training[1]]).frame)


def test_a_model_that_undoes_its_flips_gets_them_about_its_grids_middle(world):
    radar = "experiment=simplebev_radar", *TINY_SIMPLEBEV[1:], "data.radar_sweeps=1"
    model, data, plain = built(world, *radar)
    frames = given_frames(model, data, collate([plain[1]]).frame)
    training = only_flips(world, model, data)
    by_flips = {tuple(frame.flipped[0].tolist()): frame for frame in frames.values()}
    while by_flips:
        want = collate([training[1]]).frame
        if got := by_flips.pop(tuple(want.flipped[0].tolist()), None):
            assert_same_sensors(got, want)
            assert (got.cameras.mirrored == (got.flipped.sum() == 1)).all()

    ramp = torch.arange(24 * 32.0).view(1, 24, 32)  # The model has reflected its own outputs back.
    runner = MirroredRunner(lambda _: Prediction(masks={"vehicle": ramp}), model, Ops(), data)
    torch.testing.assert_close(runner(collate([plain[1]]).frame).masks["vehicle"], ramp)


def test_boxes_are_reflected_as_labels_are():
    boxes = torch.randn(20, 9, dtype=torch.float64).abs() * torch.randn(20, 9).sign().index_fill(
        1, torch.arange(3, 6), 1
    )
    for x, y in (True, False), (False, True), (True, True):
        want = Cuboids.from_flat(boxes.numpy()).moved(np.diag([1 - 2 * x, 1 - 2 * y, 1.0, 1.0])).flat()
        np.testing.assert_allclose(Mirror(x, y).boxes(boxes), want, atol=1e-9)


def as_rows(detections):
    boxes, scores, classes = [each[0] for each in detections]
    rows = torch.cat([boxes[:, :6], boxes[:, 6:7].cos(), boxes[:, 6:7].sin(), boxes[:, 7:]], 1)
    return torch.cat([rows, 100 * scores[:, None], classes[:, None]], 1)[classes >= 0]


def assert_same_boxes(got, want):
    """Where all slots are full, boxes that tie for the last one may take each other's place."""
    assert len(as_rows(got)) == len(as_rows(want))
    certain = as_rows(want._replace(classes=want.classes.where(want.scores > want.scores.min(), -1)))
    assert len(certain) > 0.9 * len(as_rows(want))
    assert (as_rows(got)[:, None] - certain).abs().amax(2).amin(0).max() < 1e-3


def test_a_mirrored_frame_gives_the_mirrored_prediction(everything):
    """That holds for any weights, since both frames have the same four reflections."""
    model, data, dataset = everything
    frame = collate([dataset[1]]).frame
    runner = MirroredRunner(Runner(model, Ops()), model, Ops(), data)
    mirror = Mirror(y=True, images=True)
    plain = runner(frame)
    other = runner(mirror.frame(frame))
    close = {"atol": 1e-3, "rtol": 1e-3}
    assert not torch.allclose(model(frame).masks["vehicle"], plain.masks["vehicle"], **close)
    torch.testing.assert_close(other.masks["vehicle"].flip(-1), plain.masks["vehicle"], **close)
    torch.testing.assert_close(
        {name: each.flip(-1) for name, each in other.outputs.items()}, plain.outputs, **close
    )
    assert set(plain.outputs) == {"attribute_logits", "camera_depth"}
    back = other.detections._replace(boxes=mirror.boxes(other.detections.boxes))
    assert_same_boxes(back, plain.detections)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_model_that_is_symmetric_itself_is_left_as_it_is(everything, device):
    model, data, dataset = everything
    want = map_tensors(lambda each: each.to(device), model(collate([dataset[1]]).frame))
    mirrored = [
        (
            mirror,
            want._replace(detections=want.detections._replace(boxes=mirror.boxes(want.detections.boxes))),
        )
        for mirror in choose_mirrors(model, data)
    ]
    task = build_model(train_settings(*EVERYTHING).model, pretrained=False).tasks["boxes"].to(device)
    assert_same_boxes(task.merge(mirrored, Ops()).detections, want.detections)


@pytest.mark.parametrize("together", [False, True])
def test_each_mirror_has_a_memory_of_its_own(everything, together):
    """A stream of two frames gives what the second gives with the first as its past."""
    model, data, dataset = everything
    frame = collate([dataset[1]]).frame
    runner = MirroredRunner(Runner(model, Ops()), model, Ops(), data, together=together)
    want = MirroredRunner(Runner(model, Ops()), model, Ops(), data)(frame)
    streamed = frame._replace(past=(), memory=runner(frame.past[0]).memory)
    close = {"atol": 1e-4, "rtol": 1e-4}
    torch.testing.assert_close(runner(streamed).masks, want.masks, **close)
    torch.testing.assert_close(runner.heat_map(streamed), runner.heat_map(frame), **close)
    assert not torch.allclose(
        runner(frame._replace(past=())).masks["vehicle"], want.masks["vehicle"], **close
    )


@pytest.mark.parametrize(
    ("overrides", "sectors", "want"),
    [
        (FLIPS, None, [Mirror(y=True, images=True), Mirror(x=True, images=True), Mirror(x=True, y=True)]),
        ([], None, [Mirror(y=True), Mirror(x=True), Mirror(x=True, y=True)]),
        (["data.augmentation.flip_axes=[x]"], None, [Mirror(x=True)]),
        (["model.grid.x=[0,48,48]"], None, [Mirror(y=True)]),
        ([], [[-28, 31, 50]], [Mirror(y=True)]),
        ([], [[45, 135, 50]], [Mirror(x=True)]),
        (["data.augmentation.bev_flip=false"], None, [Mirror(y=True, images=True)]),
        ([], [[0, 60, 50]], None),
        (["model.grid.x=[0,48,48]", "model.grid.y=[-8,24,32]"], None, None),
    ],
)
def test_which_mirrors_are_used(overrides, sectors, want, caplog):
    settings = train_settings(*TINY, *overrides)
    model = build_model(settings.model, pretrained=False)
    model.search_only(sectors)
    if want is None:
        with pytest.raises(UserError, match="not symmetric along y"):
            choose_mirrors(model, settings.data)
        return
    with caplog.at_level(logging.WARNING):
        assert choose_mirrors(model, settings.data) == [Mirror(), *want]
    assert ("not trained" in caplog.text) == (not settings.data.augmentation.bev_flip)


def passes_of(*passes):
    """Each pass is a list of (changes to `CAR` by column, score, class)."""
    found = Detections(
        torch.zeros(1, len(passes), 3, 9), torch.zeros(1, len(passes), 3), torch.full((1, len(passes), 3), -1)
    )
    for number, boxes in enumerate(passes):
        for slot, (changes, score, label) in enumerate(boxes):
            found.boxes[0, number, slot] = torch.tensor([changes.get(n, each) for n, each in enumerate(CAR)])
            found.scores[0, number, slot] = score
            found.classes[0, number, slot] = label
    return found


def fused(*passes):
    found = passes_of(*passes)
    boxes, scores, classes = fuse_boxes(found, torch.ones(*found.scores.shape, len(passes), dtype=bool), 0.1)
    return boxes[classes >= 0].numpy(), scores[classes >= 0].tolist()


def test_boxes_are_weighted_by_their_scores_and_a_miss_counts_as_the_threshold():
    boxes, scores = fused([({}, 0.6, 0), ({0: 30}, 0.5, 0)], [({0: 12, 3: 5, 7: 6}, 0.2, 0)])
    np.testing.assert_allclose(boxes, [[10.5, 5, 1, 4.25, 2, 1.5, 0.3, 3, 1], [30, *CAR[1:]]], rtol=1e-6)
    assert scores == pytest.approx([0.4, 0.3])


@pytest.mark.parametrize(
    ("yaws", "want"),
    [
        ([3.1, -3.0], 0.05 - np.pi),
        ([0.2, 0.4 + np.pi, 0.3 - np.pi], 0.3 - np.pi),
        ([0.3 + np.pi / 2, 0.2, 0.4], 0.3),
    ],
)
def test_headings_that_wrap_point_backwards_or_lie_across(yaws, want):
    boxes, _ = fused(*([({6: yaw}, 0.5, 0)] for yaw in yaws))
    assert boxes[:, 6] == pytest.approx([want], abs=1e-5)


def test_neighbours_other_classes_and_boxes_of_one_pass_stay_apart():
    assert len(fused([({6: 0}, 0.6, 0)], [({1: 7, 6: 0}, 0.5, 0)])[1]) == 2
    assert len(fused([({}, 0.6, 0)], [({}, 0.5, 1)])[1]) == 2
    assert fused([({}, 0.6, 0)], [({0: 11}, 0.5, 0), ({}, 0.3, 0)])[1] == pytest.approx([0.55, 0.2])
    assert fused([], [])[1] == []


def test_the_edge_of_a_region_that_is_only_nearly_symmetric():
    """A box that only the plain pass can find keeps its score, and none is added beyond the region."""
    model = build_model(train_settings(*TINY).model, pretrained=False)
    model.search_only([[-30, 50, 50]])
    at_47_degrees = {0: 15, 1: 16}, 0.8, 0
    found = map_tensors(lambda each: each[:, 0], passes_of([at_47_degrees]))
    mirrored = [(mirror, Prediction(found)) for mirror in (Mirror(), Mirror(y=True))]
    got = model.tasks["boxes"].merge(mirrored, Ops()).detections
    assert_same_boxes(got, found)


def test_eval_and_predict_give_the_same_boxes(cli, checkpoint, tmp_path):
    given = f"checkpoint={checkpoint}", "tta=true"
    cli("eval", *given, "data.batch_size=2", "trainer.limit_val_batches=1", "output_dir=scored")
    assert "each frame along x, y and both" in " ".join(read_json(tmp_path / "scored/metrics.json")["notes"])
    results = read_json(tmp_path / "scored/results_nusc.json")["results"]
    token, want = next(each for each in results.items() if each[1])
    scores = {}
    for tta in "true", "false":
        cli(
            "predict",
            given[0],
            f"tta={tta}",
            f"data.sample='{token}'",
            f"pictures={tta}",
            f"output_dir={tta}",
        )
        scores[tta] = [
            box["score"] for box in read_json(tmp_path / tta / "detections.json")["frames"][0]["boxes"]
        ]
    assert scores["true"][:20] == pytest.approx(
        sorted(box["detection_score"] for box in want)[:-21:-1], abs=1e-5
    )
    assert scores["true"] != scores["false"]
