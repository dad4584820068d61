"""Sparse convolution against PyTorch's dense one in float64."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from flashbev_ops import Sites, SparseConv, sparse_conv
from flashbev_ops.sparse import fused, streams, tiles

TOLERANCES = {torch.float32: 3e-6, torch.float16: 2e-3, torch.bfloat16: 1e-2}  # Of the relative norm.

each_kernel = pytest.mark.parametrize("channels", [4, 20], ids=["narrow", "wide"])


def random_sites(shape, batch, share, device):
    """In a random order. The second sample is empty, and the last has both of its far corners."""
    active = torch.rand(batch, *shape) < share
    active[1:2] = False
    active[-1].view(-1)[[0, -1]] = True
    indices = active.nonzero()
    return Sites(indices[torch.randperm(len(indices))].to(device), shape, batch)


def leaves(sites, channels, outputs, kernel, dtype=torch.float32):
    shapes = (len(sites), channels), (outputs, *kernel, channels)
    return [torch.randn(shape).to(sites.indices.device, dtype).requires_grad_() for shape in shapes]


def dense_oracle(features, sites, weight, stride=None, padding=None):
    """The result's rows, their indices, and the map's shape."""
    convolve, indices = F.conv3d if len(sites.shape) == 3 else F.conv2d, sites.indices.cpu().long()
    weight = weight.cpu().double().movedim(-1, 1)
    padding = [size // 2 for size in weight.shape[2:]] if padding is None else padding

    def on_map(rows, kernel):
        dense = rows.new_zeros(sites.batch, *sites.shape, rows.shape[1]).index_put(tuple(indices.T), rows)
        return convolve(dense.movedim(-1, 1), kernel, None, stride or 1, padding).movedim(1, -1)

    result, wanted = on_map(features.cpu().double(), weight), indices
    if stride:
        wanted = (
            on_map(torch.ones(len(indices), 1), torch.ones(1, 1, *weight.shape[2:]))[..., 0].gt(0.5).nonzero()
        )
    return result[tuple(wanted.T)], wanted, result.shape[1:-1]


def assert_near(got, want, dtype=torch.float32):
    assert got.shape == want.shape
    got, want = got.detach().cpu().double(), want.detach().cpu().double()
    assert (got - want).norm() <= TOLERANCES[dtype] * want.norm()


def assert_equals_dense(sites, channels, outputs, kernel, dtype=torch.float32, backend="fused", **window):
    inputs = leaves(sites, channels, outputs, kernel, dtype)
    got, found = sparse_conv(inputs[0], sites, inputs[1], backend=backend, **window)
    want, indices, shape = dense_oracle(inputs[0], sites, inputs[1], **window)
    assert (found.indices.tolist(), found.shape, got.dtype) == (indices.tolist(), shape, dtype)
    assert_near(got, want, dtype)
    cotangent = torch.randn(want.shape).to(dtype)
    grads = [torch.autograd.grad(result, inputs, cotangent.to(result)) for result in (got, want)]
    for pair in zip(*grads, strict=True):
        assert_near(*pair, dtype)


@pytest.mark.parametrize(
    ("shape", "kernel", "window"),
    [
        ((5, 8, 7), (3, 3, 3), {}),
        ((5, 8, 7), (3, 3, 3), {"stride": 2}),
        ((3, 4, 7), (1, 1, 1), {}),
        ((3, 4, 7), (1, 1, 1), {"stride": 2}),
        ((3, 6, 4), (5, 5, 5), {}),
        ((4, 5, 6), (5, 5, 5), {"stride": 3}),
        ((5, 4, 3), (3, 1, 1), {"stride": (2, 1, 1), "padding": 0}),
        ((5, 6, 4), (3, 3, 3), {"stride": 2, "padding": (0, 1, 1)}),
        ((9, 6), (3, 3), {}),
        ((9, 6), (3, 3), {"stride": 1}),
        ((9, 7), (5, 5), {}),
        ((9, 7), (5, 3), {"stride": 2, "padding": (4, 0)}),
        ((8, 7), (2, 2), {"stride": 2, "padding": 0}),
        ((1, 1), (3, 3), {"stride": 2}),
    ],
    ids=str,
)
def test_every_window(device, shape, kernel, window):
    """The forward pass takes the kernel for narrow layers, and the features' gradient the other."""
    assert_equals_dense(random_sites(shape, 3, 0.15, device), 3, 17, kernel, **window)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize(("channels", "outputs"), [(1, 1), (5, 16), (12, 29), (37, 20), (150, 131)])
def test_any_channels_in_each_dtype(kernel_device, channels, outputs, dtype):
    sites = random_sites((12, 11), 1, 0.6, kernel_device)
    assert_equals_dense(sites, channels, outputs, (3, 3), dtype, stride=1 if channels == 37 else None)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["fused", "tensorized"])
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize(("channels", "stride"), [(16, None), (32, 2), (64, None), (128, None)])
def test_many_sites(channels, stride, dtype, backend):
    sites = random_sites((9, 61, 58), 3, 0.3, "cuda")
    assert_equals_dense(sites, channels, channels, (3, 3, 3), dtype, backend, stride=stride)


@pytest.fixture
def in_halves(monkeypatch):
    """As for a long product, which the interpreter would take hours for."""
    monkeypatch.setattr(fused, "convolution_tiles", lambda *_: tiles.Tiles("halves", 64, 64, 64, 4, 3))


@pytest.mark.parametrize("stride", [None, 2])
def test_float16_halves_have_the_accuracy_of_float32(kernel_device, in_halves, stride):
    assert_equals_dense(random_sites((7, 6), 2, 0.6, kernel_device), 72, 67, (3, 3), stride=stride)


def test_halves_keep_each_row_and_output_channel_far_beyond_float16s_range(kernel_device, in_halves):
    sites = random_sites((9, 8), 1, 0.3, kernel_device)
    features, weight = [leaf.detach() for leaf in leaves(sites, 16, 8, (3, 3))]
    features *= 10 ** (40 * torch.rand_like(features[:, :1]) - 20)
    features[3], features[0, 0] = 0, torch.inf
    factors = torch.logspace(-10, 10, 8, device=kernel_device)
    got = (
        sparse_conv(features, sites, weight * factors[:, None, None, None])[0].cpu().double() / factors.cpu()
    )
    want = dense_oracle(features, sites, weight)[0]
    finite = want.isfinite().all(1)
    assert 0 < (~finite).sum() <= 9 and not got[~finite].isfinite().any()
    for pair in zip(got[finite], want[finite], strict=True):
        assert_near(*pair)


@pytest.mark.gpu
@pytest.mark.parametrize("stride", [None, 2])
def test_a_long_product_takes_the_halves(monkeypatch, stride):
    monkeypatch.setattr(tiles, "_HALVES_FROM", 0)
    assert_equals_dense(random_sites((9, 31, 28), 3, 0.3, "cuda"), 64, 128, (3, 3, 3), stride=stride)


@pytest.mark.gpu
@torch.no_grad()
def test_tables_from_the_second_stream_outlive_the_products_that_read_them(monkeypatch):
    start = random_sites((16, 64, 64), 2, 0.2, "cuda")
    features, weight = leaves(start, 16, 16, (3, 3, 3))

    def chain():
        rows, sites = features, Sites(start.indices.clone(), start.shape, start.batch)
        for stride in (None, 2, None, 1, 2, None):
            rows, sites = sparse_conv(rows, sites, weight, stride=stride)
            torch.cuda._sleep(10**7)  # The products fall behind, while their sites are freed.
        return rows, sites._stream

    want, stream = chain()
    monkeypatch.setattr(streams, "_FEWEST_SITES", 0)
    got, second = chain()
    assert stream is None and second is not None and torch.equal(got, want)


@pytest.mark.parametrize("stride", [None, 2])
@pytest.mark.parametrize("count", [0, 1])
def test_no_site_or_one(device, count, stride):
    sites = Sites(torch.tensor([[1, 2, 0, 3]], device=device)[:count], (3, 4, 4), 2)
    assert_equals_dense(sites, 3, 2, (3, 3, 3), stride=stride)


@pytest.mark.parametrize("stride", [None, 2])
def test_linear_indices_beyond_32_bits(device, stride):
    """A patch in the far corner of a huge map gives what it gives on a small one."""
    small, shift = random_sites((4, 6, 8), 3, 0.3, device), torch.tensor([0, 2**10, 2**16, 2**18])
    huge = Sites(small.indices + shift.to(device), (torch.tensor(small.shape) + shift[1:]).tolist(), 3)
    inputs = leaves(small, 4, 4, (3, 3, 3))
    got, found = sparse_conv(inputs[0], huge, inputs[1], stride=stride)
    want, indices, _ = dense_oracle(inputs[0], small, inputs[1], stride)
    assert found.volume > 2**40 and found.indices.tolist() == (indices + shift // (stride or 1)).tolist()
    assert_near(got, want)
    cotangent = torch.randn(want.shape)
    for pair in zip(*[torch.autograd.grad(y, inputs, cotangent.to(y)) for y in (got, want)], strict=True):
        assert_near(*pair)


def fitted_norm(channels, device, **options):
    norm = nn.BatchNorm1d(channels, eps=0.1, **options).to(device).eval()
    for tensor in (*norm.parameters(), norm.running_mean, norm.running_var):
        tensor.data.uniform_(0.5, 2)
    return norm


@pytest.mark.parametrize("mode", ["inference", "gradient", "training", "no affine"])
@each_kernel
def test_bias_norm_residual_and_relu(device, channels, mode):
    sites, norm = random_sites((9, 7), 2, 0.5, device), fitted_norm(6, device, affine=mode != "no affine")
    conv = SparseConv(2, channels, 6, bias=True).to(device)
    features = torch.randn(len(sites), channels, device=device)
    nn.init.normal_(conv.bias)
    residual = torch.randn(6, len(sites), device=device).T
    with torch.set_grad_enabled(mode == "gradient"):
        got, _ = conv(features, sites, norm=norm.train(mode == "training"), residual=residual, relu=True)
    want = (norm(dense_oracle(features, sites, conv.weight)[0].to(features) + conv.bias) + residual).relu()
    assert_near(got, want)
    if mode == "gradient":
        learned = conv.weight, conv.bias, norm.weight
        for pair in zip(*[torch.autograd.grad(y.square().sum(), learned) for y in (got, want)], strict=True):
            assert_near(*pair)


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(
    "side", [7, 500]
)  # Output sites are marked on a small map, and sorted on a large one.
@each_kernel
def test_a_capacity_pads_and_an_overflow_is_loud(device, channels, side, grad):
    exact = Sites(random_sites((6, 7), 3, 0.3, device).indices, (side, side), 3)
    features, weight = leaves(exact, channels, channels, (3, 3))
    norm = fitted_norm(channels, device)
    padding = torch.tensor([[-1, 0, 0], [0, 1, side], [3, 1, 1]], device=device)
    padded = Sites(torch.cat([padding, exact.indices]), exact.shape, 3, padded=True)

    def two_layers(rows, sites, capacity):
        with torch.set_grad_enabled(grad):
            rows, sites = sparse_conv(rows, sites, weight, stride=2, capacity=capacity, norm=norm)
            return sparse_conv(rows, sites, weight, norm=norm, relu=True)

    want, wanted = two_layers(features, exact, None)
    for spare in (5, 0, -1):
        got, found = two_layers(F.pad(features, (0, 0, 3, 0), value=torch.nan), padded, len(want) + spare)
        assert len(got) == len(found) == len(want) + spare and found.overflow.item() == (spare < 0)
        if spare < 0:
            assert got.isnan().all()
            continue
        assert torch.equal(found.indices[: len(want)], wanted.indices)
        assert_near(got, F.pad(want, (0, 0, 0, spare)))
        if grad:
            grads = [torch.autograd.grad(y.sum(), (features, weight), retain_graph=True) for y in (got, want)]
            for pair in zip(*grads, strict=True):
                assert_near(*pair)


@pytest.mark.gpu
def test_a_remembered_kernel_is_not_used_for_an_unaligned_tensor():
    sites = random_sites((9, 7), 1, 0.5, "cuda")
    features, weight = [leaf.detach() for leaf in leaves(sites, 16, 16, (3, 3))]
    shifted = F.pad(features.flatten(), (1, 0))[1:].view_as(features)
    for rows in (features, features, shifted, features):
        assert_near(sparse_conv(rows, sites, weight)[0], dense_oracle(features, sites, weight)[0])


def test_autocast_rounds_the_operands_and_not_the_weights_gradient(device):
    sites = random_sites((9, 7), 1, 0.5, device)
    features, weight = leaves(sites, 16, 16, (3, 3))
    with torch.autocast(device.type, torch.bfloat16):
        got, _ = sparse_conv(features, sites, weight)
    want = dense_oracle(features, sites, weight)[0]
    grads = [torch.autograd.grad(result.sum(), weight)[0] for result in (got, want)]
    assert (got.dtype, grads[0].dtype) == (torch.bfloat16, torch.float32)
    assert_near(got, want, torch.bfloat16)
    assert_near(*grads, torch.bfloat16)


def test_a_table_is_built_once_for_a_set_of_sites(kernel_device, monkeypatch):
    from flashbev_ops.sparse import tables

    calls, build = [], tables.neighbours
    monkeypatch.setattr(tables, "neighbours", lambda *arguments: calls.append(1) or build(*arguments))
    sites = random_sites((5, 5), 1, 0.5, kernel_device)
    features, weight = leaves(sites, 2, 2, (3, 3))
    found = [sparse_conv(features, sites, weight, stride=stride)[1] for stride in (None, 2, None, 2)]
    assert len(calls) == 2 and found[0] is sites and found[1] is found[3]


@pytest.mark.parametrize(
    ("indices", "arguments", "message"),
    [
        ([[0, 1, 1], [0, 1, 1]], {}, r"\[0, 1, 1\] is given twice"),
        ([[0, 1, 1], [0, 0, 4]], {}, r"\[0, 0, 4\] is outside"),
        ([[0, 1, 1], [1, 0, 0]], {"stride": 2}, r"\[1, 0, 0\] is outside"),
        ([[0, 1, 1], [0, 2**32, 0]], {}, "is outside"),
        ([[0, 1, 1]], {}, r"features must be \(1, 3\)"),
        ([[0, 1], [0, 2]], {}, r"indices must be \(R, 3\)"),
        (None, {"weight": torch.ones(3, 7, 7, 3)}, "from 1 to 5"),
        (None, {"weight": torch.ones(3, 2, 2, 3)}, "needs odd sizes"),
        (None, {"weight": torch.ones(3, 3, 3, 3, 3)}, "with 2 kernel sizes"),
        (None, {"weight": torch.ones(3, 5, 5, 3), "stride": 1, "padding": 0}, "exceeds a map"),
        (None, {"stride": 0}, "stride must be"),
        (None, {"stride": 2, "capacity": 0}, "capacity must be"),
        (None, {"bias": torch.ones(2)}, "bias must be"),
        (None, {"residual": torch.ones(3)}, "residual must be"),
        (None, {"stride": 2, "capacity": 9, "norm": nn.BatchNorm1d(3)}, "cannot train on padded sites"),
        (None, {"backend": "spconv"}, "backend must be"),
    ],
)
def test_wrong_arguments_are_named(indices, arguments, message):
    with pytest.raises(ValueError, match=message):
        sites = Sites(torch.tensor(indices or [[0, 1, 1], [0, 2, 2]]), (4, 4), 1)
        sparse_conv(torch.ones(2, 3), sites, **({"weight": torch.ones(3, 3, 3, 3)} | arguments))


@pytest.mark.gpu
def test_opcheck():
    import flashbev_ops.lowlevel  # noqa: F401  # It registers the operators of voxels and sums.

    sites, ops = random_sites((5, 8, 7), 2, 0.3, "cuda"), torch.ops.flashbev
    features, weight = [leaf.detach() for leaf in leaves(sites, 16, 16, (3, 3, 3))]
    indices, shape, geometry = sites.indices, [5, 8, 7], [3, 3, 3, 1, 1, 1, 1, 1, 1]
    keys, rows = (indices * indices.new_tensor([280, 56, 7, 1])).sum(1).sort()
    table = ops.neighbour_table(*(lookup := (indices, keys, rows, None, 2, shape, shape, geometry, False)))
    ones, points = torch.ones(16, device="cuda"), torch.rand(2, 50, 5, device="cuda")
    voxel_keys, numbers = ops.point_keys(
        *(grid := (points, 4, [4, 4, 4], [0, 0, 0, 0.25, 0.25, 0.25]))
    ).sort()
    for op, arguments in [
        (ops.indices_of, (keys, shape)),
        (ops.reach, (indices, 2, shape, shape, geometry, True)),
        (ops.reach, (indices, 2, shape, shape, geometry, False)),
        (ops.neighbour_table, lookup),
        (ops.sparse_convolve, (features, weight, table, True)),
        (
            ops.sparse_convolve,
            (features, weight, table, False, ones, features, True, *[ones] * 4, 0.1),
        ),
        (ops.sparse_weight_gradient, (features, features, table)),
        (ops.sum_rows, (points[0].clone().requires_grad_(), torch.arange(51).int().cuda().view(17, 3))),
        (ops.point_keys, grid),
        (ops.voxel_starts, (voxel_keys, numbers, None, 50, 128, 9, False)),
        (ops.voxel_means, (points, voxel_keys, numbers, torch.arange(3, device="cuda"), 128, 3)),
    ]:
        torch.library.opcheck(op.default, arguments)


@pytest.mark.gpu
@pytest.mark.parametrize("channels", [16, 32], ids=["narrow", "wide"])
def test_compiles_with_its_gradient(channels):
    indices = random_sites((20, 20), 2, 0.3, "cuda").indices
    features, weight = leaves(Sites(indices, (20, 20), 2), channels, channels, (3, 3))

    def two_layers(features, weight):
        features, sites = sparse_conv(features, Sites(indices, (20, 20), 2), weight, relu=True)
        return sparse_conv(features, sites, weight, stride=2, capacity=200)[0]

    results = [call(features, weight) for call in (torch.compile(two_layers, fullgraph=True), two_layers)]
    assert_near(*results)
    for pair in zip(
        *[torch.autograd.grad(y.square().sum(), (features, weight)) for y in results], strict=True
    ):
        assert_near(*pair)
