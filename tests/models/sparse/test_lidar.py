import numpy as np
import pytest
import torch
from helpers import TINY_VOXELNEXT, model_and_batch, to_device, with_boxes

from flashbev_det.core.batch import Frame
from flashbev_det.models import Voxelizer
from flashbev_det.models.sparse.backbone import HeightCompression
from flashbev_det.settings.ops import TENSORIZED, Ops
from flashbev_ops import BEVGrid, Sites

on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def on_device(world, device):
    model, batch = model_and_batch(world, *TINY_VOXELNEXT, samples=(1, 5))
    return model.to(device), to_device(batch, device)


@pytest.mark.parametrize("capacity", [None, 90])
@pytest.mark.parametrize("limit", [1, 25, 1000])
def test_voxels_open_in_point_order(device, limit, capacity):
    points = torch.randn(2, 300, 5)
    points[0, 200:], points[1, 0, 3] = torch.nan, torch.inf
    want = {}
    for sample, cloud in enumerate(points.numpy()):
        own = {}
        for point in cloud[np.isfinite(cloud).all(1)]:
            cell = tuple(np.floor(point[:3] - np.float32([-2, -2, -1])).astype(int)[::-1])
            if min(cell) >= 0 and all(np.less(cell, (2, 5, 4))) and (cell in own or len(own) < limit):
                own.setdefault(cell, []).append(point)
        want |= {(sample, *cell): np.mean(members[:3], 0) for cell, members in own.items()}
    voxelizer = Voxelizer(BEVGrid((-2, 2, 4), (-2, 3, 5), (-1, 1, 2)), 3, training_voxels=limit, voxels=1)
    voxelizer.capacity = capacity
    rows, sites = voxelizer(points.to(device))
    spare = capacity - len(want) if capacity else 0
    assert list(map(tuple, sites.indices.tolist())) == sorted(want) + [(2, 0, 0, 0)] * spare
    np.testing.assert_allclose(
        rows.cpu(), [want[cell] for cell in sorted(want)] + [[0] * 5] * spare, atol=1e-6
    )
    voxelizer.capacity = len(want) - 1
    assert voxelizer(points.to(device))[1].overflow and not sites.overflow


@pytest.mark.parametrize(("capacity", "overflows"), [(3, True), (4, False), (5, False)])
def test_a_cloud_over_the_limit_overflows_only_a_smaller_capacity(device, capacity, overflows):
    voxelizer = Voxelizer(BEVGrid((0, 9, 9), (0, 1, 1), (0, 1, 1)), 3, training_voxels=4, voxels=4)
    voxelizer.capacity = capacity
    points = torch.zeros(1, 7, 5, device=device)
    points[0, :, 0] = 6 - torch.arange(7)
    _, sites = voxelizer(points)
    assert sites.overflow == overflows
    assert overflows or (sites.indices[:4, 3].tolist(), voxelizer.dropped) == ([3, 4, 5, 6], 3)


def test_points_on_the_voxels_faces_fall_as_float32_division_has_it(kernel_device):
    faces = np.float32(np.arange(1441) * 0.075 - 54)
    x = np.concatenate([np.nextafter(faces, -99), faces, np.nextafter(faces, 99)])
    cells = np.floor((x - np.float32(-54)) / np.float32(0.075))
    points = torch.zeros(1, len(x), 5)
    points[0, :, 0], points[0, :, 1] = torch.from_numpy(x), torch.arange(len(x)) + 0.5
    voxelizer = Voxelizer(BEVGrid((-54, 54, 1440), (0, len(x), len(x)), (-1, 1, 1)), 1, 9999, 9999)
    _, sites = voxelizer(points.to(kernel_device))
    assert sites.indices[:, 3].tolist() == cells[(cells >= 0) & (cells < 1440)].tolist()


def test_voxels_that_the_limit_drops_are_reported_once(device, caplog):
    voxelizer = Voxelizer(BEVGrid((0, 9, 9), (0, 1, 1), (0, 1, 1)), 3, training_voxels=2, voxels=4)
    points = torch.zeros(1, 14, 5, device=device)
    points[0, :, 0] = torch.arange(14) // 2
    voxelizer.train()(points)
    voxelizer.eval()(points[:, :8])
    assert not caplog.messages
    assert len(voxelizer(points)[0]) == len(voxelizer(points)[0]) == 4
    assert [message[:22] for message in caplog.messages] == ["3 voxels were left out"]


@pytest.mark.parametrize("capacity", [None, 80])
@pytest.mark.parametrize("channels", [5, 130])
def test_height_compression_adds_dense_maps_and_passes_their_gradient(device, channels, capacity):
    shapes = (5, 7, 5), (3, 4, 3), (2, 2, 2)
    dense, used, maps = torch.zeros(2, 7, 5, channels, dtype=torch.float64), torch.zeros(2, 7, 5).bool(), []
    leaves = []
    for level, shape in enumerate(shapes):
        indices = (torch.rand(2, *shape) < 0.25).nonzero()
        leaves.append(torch.randn(len(indices), channels, requires_grad=True))
        for (sample, _, y, x), row in zip(indices.tolist(), leaves[-1], strict=True):
            dense[sample, y * 2**level, x * 2**level] += row
            used[sample, y * 2**level, x * 2**level] = True
        padding = torch.tensor([[2, 0, 0, 0]] * 3)[: 3 * bool(capacity)]
        rows = torch.cat([leaves[-1], torch.ones(len(padding), channels)])
        sites = Sites(torch.cat([indices, padding]).to(device), shape, 2, padded=bool(capacity))
        maps.append((rows.to(device), sites))
    compression = HeightCompression()
    compression.capacity = capacity
    sums, sites = compression(maps, "fused")
    count, want = int(used.sum()), dense[used].float()
    assert sites.indices[:count].tolist() == used.nonzero().tolist()
    assert len(sums) == (capacity or count) and not sums[count:].any() and not sites.overflow
    torch.testing.assert_close(sums[:count].cpu(), want)
    weights = torch.randn_like(want)
    gradients = [torch.autograd.grad(each, leaves, weights) for each in (sums[:count].cpu(), want)]
    torch.testing.assert_close(*gradients)
    compression.capacity = count - 1
    assert compression(maps, "fused")[1].overflow


@on_each_device
@pytest.mark.parametrize("lacking", ["one scan", "all scans", "all points", "all but a point", "boxes"])
def test_empty_scans_and_frames_without_boxes_are_valid(world, device, lacking):
    model, batch = on_device(world, device)
    if lacking == "boxes":
        batch = with_boxes(batch, 0)
    elif lacking == "all points":
        batch = batch._replace(frame=Frame(lidar=batch.frame.lidar[:, :0]))
    else:
        batch.frame.lidar[: 1 if lacking == "one scan" else 2] = torch.nan
        if lacking == "all but a point":
            batch.frame.lidar[1, 0] = -1
    losses = model.losses(batch, Ops())
    sum(losses.values()).backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters())  # None would stall DDP.
    assert all(value.isfinite().all() for value in model.state_dict().values())
    assert (losses["box"] == 0) == (lacking in ("all scans", "all points", "boxes"))
    with torch.inference_mode():
        found = model.eval()(batch.frame, Ops()).detections.classes >= 0
    assert found[0].any() == (lacking == "boxes")


@on_each_device
@torch.no_grad()
def test_a_sample_gets_the_same_boxes_in_any_batch_and_with_either_op_set(world, device):
    model, batch = on_device(world, device)
    model.eval().box_head.heat.bias -= 0.5
    both = model(batch.frame, Ops()).detections
    assert (both.classes >= 0).sum() > 20
    for sample in range(2):
        alone = model(Frame(lidar=batch.frame.lidar[sample : sample + 1]), TENSORIZED).detections
        torch.testing.assert_close(
            [field[sample] for field in both], [field[0] for field in alone], atol=1e-3, rtol=1e-3
        )


@pytest.mark.parametrize(
    ("device", "dtype"),
    [
        ("cpu", torch.bfloat16),
        *(pytest.param("cuda", d, marks=pytest.mark.gpu) for d in (torch.float16, torch.bfloat16)),
    ],
)
def test_mixed_precision_stays_near_float32(world, device, dtype):
    model, batch = on_device(world, device)
    want = model.losses(batch, Ops())
    with torch.autocast(device, dtype):
        torch.testing.assert_close(model.losses(batch, Ops()), want, rtol=0.05, atol=0)
    with torch.inference_mode():
        want, _ = model.eval().features(batch.frame, Ops())
        with torch.autocast(device, dtype):
            got, _ = model.features(batch.frame, Ops())
    assert (got - want).norm() < 0.03 * want.norm()
