import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.interpolate import RegularGridInterpolator
from sklearn.metrics import jaccard_score

from flashbev_det.core.batch import Prediction
from flashbev_det.core.errors import UserError
from flashbev_det.core.geometry.mirror import Mirror
from flashbev_det.data.augment.geometric import random_world_warp
from flashbev_det.models.segmentation import voxel_loss
from flashbev_det.parts import OccupancyTask, Ops
from flashbev_det.settings.data import Augmentation
from flashbev_ops import BEVGrid

GRID = BEVGrid((-40, 40, 200), (-40, 40, 200), (-1, 3, 4))
HEIGHTS = (-1, 5.4, 16)


@pytest.fixture
def file(shared, tmp_path):
    (tmp_path / "gts/scene/token").mkdir(parents=True)
    return shutil.copyfile(shared / "occupancy/labels.npz", tmp_path / "gts/scene/token/labels.npz")


def targets(file, grid_from_ego=None, grid=GRID, folder=None):
    sample = SimpleNamespace(root=file.parents[3], scene="scene", token="token")
    sample.settings = SimpleNamespace(occupancy=folder)
    sample.grid_from_ego = np.eye(4) if grid_from_ego is None else grid_from_ego
    return OccupancyTask(grid, 4, 4, HEIGHTS, 1).targets(sample)


def as_prediction(classes):
    return Prediction(
        outputs={"occupancy_logits": F.one_hot(classes.long(), 18).permute(0, 3, 4, 1, 2).float()}
    )


def test_real_labels_are_read_and_mirrored_exactly(file):
    theirs = np.load(file)
    for folder in (None, str(file.parents[2]), str(file.parents[3])):
        ours = targets(file, folder=folder)
        np.testing.assert_array_equal(ours["classes"], theirs["semantics"])
    assert ours["visible"].sum() == 43_355 and (ours["classes"] == 17).sum() == 600_908
    mirrored = targets(file, np.diag([1.0, -1, 1, 1]))
    np.testing.assert_array_equal(mirrored["classes"], theirs["semantics"][:, ::-1])
    np.testing.assert_array_equal(mirrored["visible"], theirs["mask_camera"][:, ::-1])


@pytest.mark.parametrize("tilt", [0, 5])
def test_real_labels_follow_every_augmentation_onto_another_grid(file, tilt):
    ranges = Augmentation(bev_zoom=0.2, bev_shift=3, bev_rotation=180, bev_tilt=tilt, bev_flip=True)
    warp = random_world_warp(ranges, np.random.default_rng(tilt))
    grid = BEVGrid((-10, 50, 60), (-45, 45, 50), (0, 1, 1))
    ours = targets(file, warp, grid)
    axes = [each.double().numpy() for each in BEVGrid(grid.x, grid.y, HEIGHTS).centres(dtype=torch.float64)]
    places = (np.stack(np.meshgrid(*axes, indexing="ij"), -1) - warp[:3, 3]) @ np.linalg.inv(warp[:3, :3]).T
    centres = [low - 0.2 + 0.4 * np.arange(count + 2) for low, count in ((-40, 200), (-40, 200), (-1, 16))]
    for name, theirs, outside in (("classes", "semantics", 255), ("visible", "mask_camera", 0)):
        values = np.pad(np.load(file)[theirs], 1, constant_values=outside).astype(float)
        want = RegularGridInterpolator(centres, values, "nearest", False, outside)(places)
        assert (ours[name] != want).mean() < 1e-3 and (want == outside).any() and (want != outside).any()


def test_scores_equal_scikit_learns_on_real_labels(file):
    task, own = OccupancyTask(GRID, 4, 4, HEIGHTS, 1), targets(file)
    truth = {name: torch.tensor(np.stack([each[:100], each[100:]])) for name, each in own.items()}
    found = truth["classes"].roll(1, 1)
    found[1, :9] = 9  # No trailer is labelled, and that class then counts with an IoU of 0.
    scores = task.score({"confusion": task.measure(as_prediction(found), truth)["confusion"].numpy()})
    pair = [each[truth["visible"]].numpy() for each in (truth["classes"], found)]
    present = np.setdiff1d(np.union1d(*pair), [17])
    want = jaccard_score(*pair, labels=present, average=None)
    assert 9 not in pair[0] and 9 in present and 5 < len(present) < 17
    np.testing.assert_allclose(np.array(list(scores["occupancy_iou"].values()))[present], want)
    assert scores["occupancy_miou"] == pytest.approx(want.mean())
    assert scores["occupied_iou"] == pytest.approx(jaccard_score(pair[0] != 17, pair[1] != 17))


@pytest.mark.parametrize("balance", [0, 0.5])
def test_the_loss_is_the_cross_entropy_and_dices_over_the_counted_voxels(balance):
    logits, classes, counted = torch.randn(2, 50, 18), torch.randint(4, (2, 50)), torch.rand(2, 50) < 0.6
    kept, truth = logits[counted], classes[counted]
    entropy = F.cross_entropy(kept, truth, truth.bincount(minlength=18).clamp(min=1).float() ** -balance)
    chances = kept.softmax(1)
    dice = [
        1 - 2 * chances[truth == n, n].sum() / (chances[:, n].sum() + (truth == n).sum()) for n in range(4)
    ]
    classes = classes.where(counted, 255).to(torch.uint8)
    torch.testing.assert_close(voxel_loss(logits, classes, counted, balance, 2), entropy + sum(dice) / 2)
    assert voxel_loss(logits, classes, counted & False, balance, 1) == 0


def test_mirrored_predictions_merge_into_the_plain_one():
    task, classes = OccupancyTask(GRID, 4, 4, HEIGHTS, 1), torch.randint(18, (1, 5, 6, 16))
    views = [
        (Mirror(), torch.zeros_like(classes)),
        (Mirror(y=True), classes.flip(2)),
        (Mirror(x=True), classes.flip(1)),
    ]
    merged = task.merge([(mirror, as_prediction(each)) for mirror, each in views], Ops())
    assert task.decode(merged.outputs)["occupancy"].tolist() == classes.tolist()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda file, _: file.unlink(), "is missing: data.occupancy="),
        (lambda file, _: file.write_bytes(file.read_bytes()[:9000]), "is no file of Occ3D's"),
        (lambda file, own: np.savez(file, semantics=own["semantics"]), "mask_camera"),
        (lambda file, own: np.savez(file, **own | {"semantics": np.array([{}])}), "is no file of Occ3D's"),
        (
            lambda file, own: np.savez(file, **own | {"semantics": own["semantics"].T}),
            "must have .200, 200, 16.",
        ),
        (lambda file, own: np.savez(file, **own | {"semantics": own["semantics"] + 1}), "from 0 to 17"),
    ],
)
def test_a_faulty_file_is_named(file, damage, message):
    damage(file, dict(np.load(file)))
    with pytest.raises(UserError, match=message):
        targets(file)
