"""The temporal stage: its alignment, its memory, and evaluation in streams."""

import math

import numpy as np
import pytest
import torch
from helpers import TINY, edit_table, model_and_batch, open_residual_blocks, train_settings, writable_copy
from nuscenes import NuScenes
from pyquaternion import Quaternion

from flashbev_det.core.batch import Memory, Motion
from flashbev_det.data.building import build_dataset
from flashbev_det.data.dataset import collate
from flashbev_det.data.loader import NuScenesData, Remembering, SceneBatches
from flashbev_det.data.tables.root import open_dataset
from flashbev_det.parts import Ops, TemporalStage
from flashbev_det.parts.build import build_model
from flashbev_ops import BEVGrid

TEMPORAL = [*TINY, "model/time=aligned", "model.time.frames=2"]
AUGMENTED = ["bev_rotation=180", "bev_zoom=0.2", "bev_shift=3", "bev_flip=true"]


def turned_and_moved(degrees, x, y):
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    return torch.tensor([[[cos, -sin, 0, x], [sin, cos, 0, y], [0, 0, 1, 0], [0, 0, 0, 1]]])


def test_a_post_stays_in_place_while_the_car_drives_round_a_corner():
    stage = TemporalStage(BEVGrid((-4.5, 10.5, 15), (-6.5, 3.5, 10), (0, 1, 1)), 1, 2, max_gap=1)
    bev, half = torch.zeros(1, 1, 15, 10), torch.tensor([0.5])
    bev[0, 0, 4 + 7, 6 + 3] = 1  # It stands 7 m ahead and 3 m to the left.
    memory = stage.remember(bev, Motion(turned_and_moved(0, 0, 0), 0 * half), stage.empty(1, "cpu"), Ops())
    memory = stage.remember(0 * bev, Motion(turned_and_moved(0, 2, 0), half), memory, Ops())
    # After 2 m, then 3 m more and a left turn, it stands 3 m ahead and 2 m to the right.
    memory = stage._advanced(memory, Motion(turned_and_moved(90, 3, 0), half), bev)
    maps, covered = stage.aligned(memory, Ops())
    want = torch.zeros(2, 15, 10)
    want[1, 4 + 3, 6 - 2] = 1
    torch.testing.assert_close(maps[0, :, 0], want)
    assert memory.ages.tolist() == [[0.5, 1.0]]
    assert covered[0, 1, : 4 + 4, 1:].all() and covered[0, 1].sum() == 8 * 9


def test_a_recurrent_memory_holds_a_fading_trail_and_cannot_grow():
    grid = BEVGrid((-4.5, 10.5, 15), (-6.5, 3.5, 10), (0, 1, 1))
    stage = TemporalStage(grid, 1, 1, max_gap=1, decay=0.5)
    ahead = Motion(turned_and_moved(0, 1, 0), torch.tensor([0.5]))
    memory = stage.empty(1, "cpu")
    for left in range(3):  # Something crosses the road 7 m ahead of the start, while the car drives on.
        bev = torch.zeros(1, 1, 15, 10)
        bev[0, 0, 4 + 7 - left, left] = 8
        _, following = stage(bev, ahead, memory, Ops())
        torch.testing.assert_close(stage.remember(bev, ahead, memory, Ops()), following)
        memory = following
    assert memory.maps[0, 0, 0, 4 + 5, :4].tolist() == pytest.approx([2, 2, 4, 0], abs=1e-5)
    assert memory.maps.sum() == pytest.approx(8)

    stage.mix.weight.data.fill_(5)
    for _ in range(30):
        _, memory = stage(torch.ones(1, 1, 15, 10), ahead, memory, Ops())
    assert memory.maps.max() == pytest.approx(1) and stage.history == 9


@pytest.fixture(scope="module")
def winding(world, tmp_path_factory):
    """The world, in which the car turns by 25 degrees in each half second."""
    root = writable_copy(world, tmp_path_factory.mktemp("winding") / "root")

    def turn(poses):
        for pose in poses:
            angle = pose["timestamp"] / 1e6 * 50 % 360
            pose["rotation"] = list(Quaternion(pose["rotation"]) * Quaternion(axis=(0, 0, 1), degrees=angle))

    edit_table(root / "v1.0-trainval", "ego_pose", turn)
    return root


@pytest.mark.parametrize(
    "extra",
    [[], ["undo_flips=true"], ["any_reference=true", "model.frame=camera"], ["model.frame=lidar"]],
    ids=lambda extra: "-".join(extra),
)
def test_a_parked_car_stays_in_place_under_every_augmentation(winding, extra):
    """Each frame's own cameras must see the car where the devkit's poses say, and the maps must follow."""
    ranges = [each if each.startswith("model") else f"data.augmentation.{each}" for each in AUGMENTED + extra]
    settings = train_settings(*TEMPORAL, *ranges, "model.channels=2", "model.grid.y=[-40,50,60]")
    model, devkit = build_model(settings.model), NuScenes("v1.0-trainval", str(winding), verbose=False)
    dataset = build_dataset(open_dataset(winding, None), settings.data, model.needs(), "train", augment=True)
    stage, sample = model.temporal, 2
    x, y, _ = model.grid.centres()
    places = torch.stack(torch.meshgrid(x, y, indexing="ij"))[None]  # Each cell holds its own position.

    def global_from_camera(sample):
        token = devkit.get("sample", dataset.split.keyframes.token[sample])["data"]["CAM_FRONT"]
        capture, pose = devkit.get("sample_data", token), np.eye(4)
        for table in ("ego_pose", "calibrated_sensor"):
            record = devkit.get(table, capture[f"{table}_token"])
            step = Quaternion(record["rotation"]).transformation_matrix
            step[:3, 3] = record["translation"]
            pose = pose @ step
        return pose

    def grid_from_pixels(of):
        return np.linalg.inv(np.vstack([of.cameras.image_from_grid[0, 0].double(), [0, 0, 0, 1]]))

    # Pixels and depth are one affine map of the camera's frame, so its motion can be written in pixels.
    plain = build_dataset(open_dataset(winding, None), settings.data, model.needs(), "train")
    pixels_from_grid = np.linalg.inv(grid_from_pixels(collate([plain[sample]]).frame))
    pixels_from_camera = pixels_from_grid @ plain.grid_from_global[sample] @ global_from_camera(sample)
    for _ in range(4):
        frame = collate([dataset[sample]]).frame
        memory = stage.empty(1, "cpu")
        for earlier in frame.past:
            memory = stage.remember(places, earlier.motion, memory, Ops())
        maps, covered = stage.aligned(stage._advanced(memory, frame.motion, places), Ops())
        for age, earlier in enumerate(frame.past[::-1]):
            then_from_now = np.linalg.inv(global_from_camera(sample - 1 - age)) @ global_from_camera(sample)
            in_pixels = pixels_from_camera @ then_from_now @ np.linalg.inv(pixels_from_camera)
            moved = grid_from_pixels(earlier) @ in_pixels @ np.linalg.inv(grid_from_pixels(frame))
            for cell in [(48, 27), (55, 20), (40, 33)]:
                want = moved @ [x[cell[0]], y[cell[1]], 0, 1]
                assert covered[0, age][cell] and np.hypot(*(want[:2] - [x[cell[0]], y[cell[1]]])) > 0.5
                np.testing.assert_allclose(maps[0, age, :, cell[0], cell[1]], want[:2], atol=2e-3)


def test_all_frames_get_the_same_change_of_their_images(world):
    ranges = [
        f"data.augmentation.{each}" for each in ("image_shift=0.2", "image_flip=true", "image_zoom=0.2")
    ]
    _, batch = model_and_batch(world, *TEMPORAL, *ranges, samples=[0, 0], augment=True)
    images = batch.frame.cameras.images  # A scene's first frame stands in for its past.
    assert all(torch.equal(earlier.cameras.images, images) for earlier in batch.frame.past)
    assert len(batch.frame.past) == 2 and not torch.equal(images[0], images[1])


@pytest.mark.parametrize(
    ("seconds", "forgets"), [(0.5, False), (1, False), (0, True), (1.01, True), (-1, True)]
)
def test_a_start_a_gap_and_time_running_backwards_empty_the_memory(seconds, forgets):
    stage = TemporalStage(BEVGrid((-4, 4, 8), (-4, 4, 8), (0, 1, 1)), 3, 2, max_gap=1)
    torch.nn.init.normal_(stage.mix.weight)
    poses = turned_and_moved(10, 1, 0).expand(1, 2, 4, 4)
    memories = [Memory(torch.randn(1, 2, 3, 8, 8), poses, torch.tensor([[0, 0.5]])), stage.empty(1, "cpu")]
    bev = torch.randn(1, 3, 8, 8)
    for step in (seconds, 0.5):  # What is forgotten does not come back.
        motion = Motion(turned_and_moved(5, 1, 1), torch.tensor([float(step)]))
        (got, fresh), memories = zip(*[stage(bev, motion, memory, Ops()) for memory in memories], strict=True)
        assert torch.equal(got, fresh) == forgets


@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16])
def test_every_weight_gets_a_gradient_and_the_past_counts(world, precision):
    model, batch = model_and_batch(world, *TEMPORAL, samples=[2, 4], augment=True)
    open_residual_blocks(model)
    with torch.autocast("cpu", precision, enabled=precision != torch.float32):
        loss = sum(model.losses(batch, Ops()).values())
    loss.backward()
    assert all(weight.grad is not None for weight in model.parameters())
    assert model.temporal.mix.weight.grad.abs().amax((0, 2, 3)).all()


@pytest.mark.parametrize("batch_size", [1, 2, 5])
@torch.no_grad()
def test_a_stream_equals_recomputing_the_past_and_encodes_each_frame_once(world, tmp_path, batch_size):
    root = writable_copy(world, tmp_path / "root")
    edit_table(
        root / "v1.0-trainval", "sample", lambda rows: rows[2].update(timestamp=rows[2]["timestamp"] + 2e6)
    )
    settings = train_settings(*TEMPORAL, f"data.batch_size={batch_size}", "data.split=train")
    model, index = build_model(settings.model).eval(), open_dataset(root, None)
    open_residual_blocks(model)
    whole = build_dataset(index, settings.data, model.needs(), "train")
    frames = collate([whole[sample] for sample in range(9)]).frame
    want = model(frames, Ops()).masks["vehicle"]
    alone = model(frames._replace(past=()), Ops()).masks["vehicle"]
    assert ((want - alone).abs().amax((1, 2)) > 0.01).tolist() == [0, 1, 0, 0, 1, 1, 0, 1, 1]

    encoded, run = [], Remembering(lambda frame: model(frame, Ops()))
    model.branches["camera"].register_forward_hook(lambda _, __, maps: encoded.append(len(maps)))
    for batch in NuScenesData(index, settings.data, model.needs()).val_dataloader():
        torch.testing.assert_close(run(batch.frame).masks["vehicle"], want[batch.samples], atol=1e-4, rtol=0)
    assert sum(encoded) == 9


@pytest.mark.parametrize("seed", range(30))
def test_each_row_of_a_batch_continues_its_scene_or_starts_one(seed):
    rng = np.random.default_rng(seed)
    scenes = np.repeat(np.arange(count := rng.integers(1, 9)), rng.integers(1, 7, count))
    size, processes = rng.integers(1, 5, 2).tolist()
    shares = [list(SceneBatches(scenes, size, processes, rank)) for rank in range(processes)]
    assert len({len(share) for share in shares}) == 1
    assert {sample for share in shares for batch in share for sample in batch} == set(range(len(scenes)))
    for share in shares:
        for before, batch in zip([[-1] * size, *share], share, strict=False):
            assert 1 <= len(batch) <= len(before)
            for last, sample in zip(before, batch, strict=False):
                assert sample == last + 1 or sample == scenes.searchsorted(scenes[sample])
