import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from view_oracle import expected, random_rig

from flashbev_det.cli.bench.cases import rig
from flashbev_det.inference.export import fixed_rig
from flashbev_det.inference.export.fixed_rig import FixedAttention, FixedSampling, SparseProduct
from flashbev_ops import BEVGrid, spatial_cross_attention

GRID = BEVGrid((-9, 11, 13), (-8, 8, 10), (-2, 3, 3))


@pytest.mark.parametrize("block", [1, 7, 1000])
@pytest.mark.parametrize("entries", [0, 5, 400])
def test_a_sparse_product_equals_the_dense_one(monkeypatch, block, entries):
    monkeypatch.setattr(fixed_rig, "_BLOCK", block)
    rows, columns = torch.randint(6, (entries,)) ** 2, torch.randint(20, (entries,))  # Most rows are empty.
    weights, matrix = torch.randn(entries) * torch.randint(2, (entries,)), torch.randn(20, 3)
    dense = torch.zeros(30, 20).index_put((rows, columns), weights, accumulate=True)
    torch.testing.assert_close(SparseProduct(rows, columns, weights, 30)(matrix), dense @ matrix)


@pytest.mark.parametrize(("height", "margin"), [("sum", 0.5), ("stack", 1.0)])
def test_the_gather_equals_the_view_transforms_definition(height, margin):
    sizes = [(7, 12), (4, 5)]
    rigs = [random_rig(1, 5, *size).expand(2, -1, -1, -1) for size in sizes]
    gather = FixedSampling([torch.zeros(2, 5, 3, *size) for size in sizes], rigs, GRID, height, margin)
    levels = [torch.randn(2, 5, 3, *size) for size in sizes]
    (fine, clear, _), (coarse, also_clear, _) = [
        expected(level, own, GRID, height, margin) for level, own in zip(levels, rigs, strict=True)
    ]
    clear = clear & also_clear
    assert clear.float().mean() > 0.9 and fine.any()
    torch.testing.assert_close(gather(levels) * clear, (fine + coarse).float() * clear, atol=1e-4, rtol=0)


@pytest.mark.parametrize("seeing", [[1, 1, 0, 1, 1], [0] * 5], ids=["one blind camera", "all blind"])
def test_attention_by_camera_equals_the_op(seeing):
    shapes, anchors = [(4, 6), (2, 3)], torch.cartesian_prod(*GRID.centres()).view(-1, 3, 3)
    projections = (random_rig(1, 5, 1, 1) * torch.tensor(seeing)[:, None, None]).expand(2, -1, -1, -1)

    def arguments():
        points = 2, len(anchors), 2, 2, 4
        learned = torch.randn(2, 5, 30, 2, 3), shapes, torch.randn(*points, 2), torch.randn(points)
        return *learned, anchors, projections

    fixed, given = FixedAttention(*arguments()), arguments()
    assert len(fixed.seen) == sum(seeing)
    torch.testing.assert_close(fixed(*given), spatial_cross_attention(*given))


def test_no_tensor_of_the_gather_is_much_larger_than_its_result():
    """In the paper's setting, where the tensorized form has tensors of 48 times the result."""
    grid, features = BEVGrid((-50, 50, 200), (-50, 50, 200), (-5, 5, 8)), [torch.ones(1, 6, 4, 56, 100)]
    gather, sizes = (
        FixedSampling(features, [torch.tensor(rig(6, 56, 100))[None].float()], grid, "sum", 0.5),
        [],
    )

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            sizes.append(result.numel())
            return result

    with Watch():
        bev = gather(features)
    assert bev.mean() > 4 and max(sizes) < 2 * bev.numel()
