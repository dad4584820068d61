"""The manual's before-and-after examples.

SimpleBEV, BEVFormer and OpenPCDet cannot be installed here. Stand-ins written from their specifications take
the calls of "before", and both blocks must give the values that were recorded from the published code.
"""

import json
import runpy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import blocks
from shapely import affinity, box
from torch import nn

_BLOCKS = blocks("replacing.md", "python")
SIMPLEBEV, BEVFORMER, OPENPCDET, SPCONV = zip(_BLOCKS[::2], _BLOCKS[1::2], strict=True)
before_and_after = pytest.mark.parametrize("side", [0, 1], ids=["before", "after"])


def run(example, **names):
    exec(example, scope := {"torch": torch, **names})
    return SimpleNamespace(**scope)


def recorded(shared, name):
    arrays = {
        key: torch.from_numpy(array) for key, array in np.load(shared / f"reference/{name}_op.npz").items()
    }
    return json.loads((shared / f"reference/{name}.json").read_text()), arrays


def unproject(features, pixels_from_reference, camera_from_reference, Z, Y, X):
    axes = [
        torch.linspace(low, high, 2 * n + 1)[1::2]
        for low, high, n in ((-50, 50, Z), (-4, 6, Y), (-50, 50, X))
    ]
    points = F.pad(torch.cartesian_prod(*axes).flip(1), (0, 1), value=1.0).T
    depth, size = (camera_from_reference @ points)[:, 2], torch.tensor(features.shape[:1:-1])
    uv = (pixels_from_reference @ points)[:, :2].mT / depth[..., None].clamp(min=1e-6)
    valid = (depth > 0) & ((uv > -0.5) & (uv < size - 0.5)).all(-1)
    samples = F.grid_sample(features, 2 * uv[:, None] / (size - 1) - 1, align_corners=False)
    return (samples[:, :, 0] * valid[:, None]).unflatten(2, (Z, Y, X))


def masked_mean(values, mask, dim):
    return (values * mask).sum(dim) / (mask.sum(dim) + 1e-6)


@pytest.mark.reference
@before_and_after
def test_simplebevs_unprojection(shared, side):
    spec, stored = recorded(shared, "simplebev")
    (H, W), intrinsics = stored["features"].shape[-2:], F.pad(stored["intrinsics"], (0, 1, 0, 1))
    intrinsics[..., 3, 3] = 1
    example = run(
        SIMPLEBEV[side],
        vox_util=SimpleNamespace(unproject_image_to_mem=unproject),
        utils=SimpleNamespace(basic=SimpleNamespace(reduce_masked_mean=masked_mean)),
        features=stored["features"],
        featpix_T_cams=torch.tensor([W / 800, H / 448, 1, 1])[:, None] * intrinsics,
        cams_T_cam0=stored["ref_from_cam"].inverse(),
        **dict(zip("ZYX", spec["cases"]["op"]["grid_zyx"], strict=True)),
    )
    torch.testing.assert_close(example.volume, stored["signed_volume"], atol=5e-4, rtol=0)


class SpatialCrossAttention(nn.Module):
    def __init__(self, width, heads, levels, points):
        super().__init__()
        inner = self.deformable_attention = nn.Module()
        inner.num_heads, inner.num_levels, inner.num_points = self.layout = heads, levels, points
        inner.sampling_offsets = nn.Linear(width, heads * levels * points * 2)
        inner.attention_weights = nn.Linear(width, heads * levels * points)
        inner.value_proj, self.output_proj = nn.Linear(width, width), nn.Linear(width, width)
        self.dropout = nn.Dropout(0.1)

    def forward(
        self, query, key, value, *, reference_points_cam, bev_mask, spatial_shapes, level_start_index
    ):
        """The anchors are (N, B, Q, A, 2), and their mask is (N, B, Q, A)."""
        inner, (heads, _, points) = self.deformable_attention, self.layout
        offsets = inner.sampling_offsets(query).unflatten(-1, (*self.layout, 2))
        weights = (
            inner.attention_weights(query).unflatten(-1, (heads, -1)).softmax(-1).view_as(offsets[..., 0])
        )
        values = inner.value_proj(value).unflatten(-1, (heads, -1)).permute(0, 2, 3, 4, 1)
        anchors, total = reference_points_cam[..., torch.arange(points) % bev_mask.shape[-1], :], 0
        for level, maps in enumerate(values.tensor_split(level_start_index[1:], dim=-1)):
            places = anchors[:, :, :, None] + offsets[:, :, :, level] / spatial_shapes[level].flip(0)
            maps = maps.flatten(0, 2).unflatten(-1, spatial_shapes[level].tolist())
            samples = F.grid_sample(maps, 2 * places.transpose(2, 3).flatten(0, 2) - 1, align_corners=False)
            samples = samples.unflatten(0, values.shape[:3])
            total = total + torch.einsum("nbmdqp,bqmp->nbqmd", samples, weights[:, :, :, level]).flatten(3)
        hit = bev_mask.any(-1, keepdim=True)
        return query + self.dropout(self.output_proj((total * hit).sum(0) / hit.sum(0).clamp(min=1)))


@pytest.mark.reference
@before_and_after
def test_bevformers_cross_attention(shared, side):
    spec, stored = recorded(shared, "sca")
    shapes, (rows, columns), bounds = stored["level_shapes"].long(), spec["bev_hw"], spec["point_cloud_range"]
    layer = SpatialCrossAttention(spec["embed"], spec["heads"], len(shapes), spec["points"]).eval()
    layer.load_state_dict({name: stored[f"param.{name}"] for name in layer.state_dict()})
    uniform = runpy.run_path(str(shared / "reference/weights.py"))["uniform"]
    features = uniform("sca/features", (*stored["value"].shape[:3], spec["embed"]), spec["seed"])
    x, y = [torch.linspace(bounds[a], bounds[a + 3], 2 * n + 1)[1::2] for a, n in enumerate((columns, rows))]
    z = torch.linspace(bounds[2] + 0.5, bounds[5] - 0.5, spec["anchors"])
    example = run(
        BEVFORMER[side],
        layer=layer,
        query=stored["query"],
        features=torch.tensor(features).float().permute(1, 2, 0, 3),
        reference_points_cam=stored["reference_uv"].transpose(0, 1),
        bev_mask=stored["anchor_mask"].transpose(0, 1),
        spatial_shapes=shapes,
        level_start_index=shapes.prod(1).cumsum(0) - shapes.prod(1),
        anchors=torch.cartesian_prod(y, x, z)[:, [1, 0, 2]].view(rows * columns, -1, 3),
        lidar2img=stored["lidar_to_image"],
        **dict(zip(("height", "width"), spec["image_hw"], strict=True)),
    )
    torch.testing.assert_close(example.output, stored["output"], atol=2e-5, rtol=0)


def nms_by_shapely(boxes, scores, threshold):
    outlines, kept = [], []
    for x, y, _, length, width, _, yaw in boxes.tolist():
        upright = box(x - length / 2, y - width / 2, x + length / 2, y + width / 2)
        outlines.append(affinity.rotate(upright, yaw, use_radians=True))
    for index in scores.argsort(descending=True).tolist():
        own = outlines[index]
        if all((own & outlines[other]).area <= threshold * (own | outlines[other]).area for other in kept):
            kept.append(index)
    return torch.tensor(kept), None


def test_openpcdets_nms():
    boxes = torch.rand(60, 9) * torch.tensor([12, 12, 2, 5, 2, 2, 6.3, 1, 1]) + 0.3
    names = {
        "boxes": boxes,
        "scores": torch.rand(60),
        "iou3d_nms_utils": SimpleNamespace(nms_gpu=nms_by_shapely),
    }
    before, after = [run(example, **names).keep.tolist() for example in OPENPCDET]
    assert after == before and 10 < len(after) < 50


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@torch.no_grad()
def test_spconvs_block(device, monkeypatch):
    pytest.importorskip("spconv.pytorch")
    if device == "cpu":  # Its CUDA builds choose an algorithm that needs a GPU, unless told otherwise.
        monkeypatch.setattr("spconv.pytorch.conv.CPU_ONLY_BUILD", True)
    active = torch.rand(2, 7, 9, 8, device=device) < 0.1
    indices, maps = active.nonzero().int().contiguous(), torch.randn(2, 7, 9, 8, 16, device=device)
    names = {"features": maps[active], "indices": indices, "shape": [7, 9, 8], "batch_size": 2}
    before, after = [run(example, **names) for example in SPCONV]
    assert sorted(before.new_indices.tolist()) == after.new_indices.tolist()
    for example in (after, before) if device == "cuda" else (after,):  # spconv can be wrong on a CPU.
        first, second = [example.block[n].weight.movedim(-1, 1) for n in (0, 3)]
        dense = F.conv3d((maps * active[..., None]).movedim(-1, 1), first, padding=1).movedim(1, -1)
        mixed = torch.zeros_like(dense).index_put((active,), example.block[1](dense[active]).relu())
        want = F.conv3d(mixed.movedim(-1, 1), second, stride=2, padding=1).movedim(1, -1)
        torch.testing.assert_close(example.new_features, want[(*example.new_indices.T,)], atol=1e-4, rtol=0)
    after.block.load_state_dict(before.block.state_dict())
