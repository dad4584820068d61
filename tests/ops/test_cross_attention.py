import json
import runpy

import numpy as np
import pytest
import torch
from view_oracle import random_rig

from flashbev_det.models.camera.attention import CrossAttention
from flashbev_ops import spatial_cross_attention
from flashbev_ops.attention.tensorized import project

both = pytest.mark.parametrize("backend", ["fused", "tensorized"])
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def random_case(
    device, batch=2, cameras=3, queries=13, heads=2, channels=5, points=3, anchors=2, shapes=((5, 7), (2, 3))
):
    """Each sample has its own rig. Anchors lie all around, so some are behind a camera, and some unseen."""
    value = torch.randn(batch, cameras, sum(h * w for h, w in shapes), heads, channels)
    logits = 2 * torch.randn(batch, queries, heads, len(shapes), points)
    places = torch.randn(queries, 1, 3) * torch.tensor([8, 8, 0]) + torch.randn(queries, anchors, 3) * 2
    rig = random_rig(max(batch, 1), cameras, 10, 10, seed=1)[:batch] / torch.tensor([10, 10, 1])[:, None]
    tensors = [
        tensor.to(device) for tensor in (value, 1.5 * torch.randn(*logits.shape, 2), logits, places, rig)
    ]
    value, offsets, logits = [tensor.requires_grad_() for tensor in tensors[:3]]
    return {
        "value": value,
        "shapes": shapes,
        "offsets": offsets,
        "logits": logits,
        "anchors": tensors[3],
        "projections": tensors[4],
    }


def oracle(value, shapes, offsets, logits, anchors, projections):
    """The formula in float64, with a sample as a sum of tents over every pixel."""
    value, offsets, logits, anchors, projections = [
        t.double().cpu() for t in (value, offsets, logits, anchors, projections)
    ]
    scaled = torch.einsum("bnij,qaj->bnqai", projections, torch.nn.functional.pad(anchors, (0, 1), value=1))
    places = scaled[..., :2] / scaled[..., 2:].clamp(min=1e-5)
    hit = (((places - 0.5).abs() < 0.5).all(-1) & (scaled[..., 2] > 1e-5)).any(-1).double()
    weights, total = logits.flatten(3).softmax(-1).view_as(logits), 0
    places = places.nan_to_num(-9)[:, :, :, None, [p % anchors.shape[1] for p in range(logits.shape[-1])]]
    for level, (maps, (height, width)) in enumerate(
        zip(value.split([h * w for h, w in shapes], 2), shapes, strict=True)
    ):
        x, y = (places * torch.tensor([width, height]) - 0.5 + offsets[:, None, :, :, level]).unbind(-1)
        across, down = [
            (1 - (at[..., None] - torch.arange(size)).abs()).relu() for at, size in ((x, width), (y, height))
        ]
        samples = torch.einsum(
            "bnqmph,bnqmpw,bnhwmd->bnqmpd", down, across, maps.unflatten(2, (height, width))
        )
        total = total + torch.einsum("bnqmpd,bqmp,bnq->bqmd", samples, weights[:, :, :, level], hit)
    return total.flatten(2) / hit.sum(1).clamp(min=1)[..., None]


def with_gradients(function, case, **extra):
    out = function(**case, **extra)
    cotangent = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(out)
    return [
        t.float().cpu()
        for t in (
            out,
            *torch.autograd.grad(out, [case[name] for name in ("value", "offsets", "logits")], cotangent),
        )
    ]


@both
@pytest.mark.parametrize(
    "sizes",
    [
        {},
        {
            "batch": 1,
            "queries": 70,
            "heads": 1,
            "channels": 32,
            "points": 4,
            "anchors": 4,
            "shapes": [(6, 9)],
        },
        {
            "batch": 1,
            "queries": 5,
            "heads": 1,
            "points": 1,
            "anchors": 3,
            "shapes": [(1, 1), (1, 4), (3, 1), (2, 2), (2, 5)],
        },
        {"batch": 1, "cameras": 35, "queries": 3, "heads": 1, "channels": 1, "points": 2, "shapes": [(3, 3)]},
    ],
    ids=["odd", "wide", "thin_levels", "many_cameras"],
)
def test_values_and_gradients_equal_the_formula(kernel_device, backend, sizes):
    case = random_case(kernel_device, **sizes)
    want = with_gradients(oracle, case)
    assert all(each.any() for each in want)
    torch.testing.assert_close(
        with_gradients(spatial_cross_attention, case, backend=backend), want, atol=2e-5, rtol=1e-4
    )


@both
def test_unseen_queries_anchors_behind_and_dead_cameras(kernel_device, backend):
    case = random_case(kernel_device, cameras=2, queries=3, heads=1, points=2)
    ahead = torch.tensor([[1.0, 0, 0.5, 0], [0, 1, 0.5, 0], [0, 0, 1, 0]])
    case["projections"][:] = ahead
    case["projections"][0, 1], case["projections"][1, 1] = torch.nan, 0
    case["anchors"][:] = torch.tensor(
        [[[0.1, 0.1, 2], [1e30, 3, -1]], [[0, 0, -2], [9, 0, 1]], [[0, 0, 3], [0.6, 0, 1]]]
    )
    got = with_gradients(spatial_cross_attention, case, backend=backend)
    torch.testing.assert_close(got, with_gradients(oracle, case), atol=2e-5, rtol=1e-4)
    assert got[0][:, [0, 2]].all() and not any(each[:, 1].any() for each in got)


@both
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_rounded_once(kernel_device, backend, dtype):
    case = random_case(kernel_device, batch=1, heads=1, channels=16)
    case |= {name: case[name].detach().to(dtype).requires_grad_() for name in ("value", "offsets", "logits")}
    with torch.autocast(kernel_device.type, dtype):
        assert spatial_cross_attention(**case, backend=backend).dtype == dtype
        got = with_gradients(spatial_cross_attention, case, backend=backend)
    for each, want in zip(got, with_gradients(oracle, case), strict=True):
        assert (each - want).norm() < 2 * torch.finfo(dtype).eps * want.norm()


@both
@pytest.mark.parametrize("empty", ["batch", "queries"])
def test_nothing_gives_nothing(kernel_device, backend, empty):
    case = random_case(kernel_device, **{empty: 0})
    out, grad_value, *_ = with_gradients(spatial_cross_attention, case, backend=backend)
    assert out.shape == (*case["logits"].shape[:2], 10) and not grad_value.any()


def test_any_strides(kernel_device):
    case = random_case(kernel_device, batch=1, heads=1)
    strided = {name: t.mT.contiguous().mT if torch.is_tensor(t) else t for name, t in case.items()}
    torch.testing.assert_close(*[with_gradients(spatial_cross_attention, each) for each in (strided, case)])


@pytest.mark.reference
@both
def test_cross_attention_equals_bevformers(shared, kernel_device, backend):
    spec, golden = (
        json.loads((shared / "reference/sca.json").read_text()),
        np.load(shared / "reference/sca_op.npz"),
    )
    uniform = runpy.run_path(str(shared / "reference/weights.py"))["uniform"]
    stored = {name: torch.from_numpy(array).to(kernel_device) for name, array in golden.items()}
    (rows, columns), (height, width), bounds = spec["bev_hw"], spec["image_hw"], spec["point_cloud_range"]
    x, y = [
        bounds[a] + (torch.arange(n) + 0.5) / n * (bounds[a + 3] - bounds[a])
        for a, n in enumerate((columns, rows))
    ]
    z = torch.linspace(bounds[2] + 0.5, bounds[5] - 0.5, spec["anchors"])
    anchors = torch.cartesian_prod(y, x, z)[:, [1, 0, 2]].view(rows * columns, -1, 3).to(kernel_device)
    projections = stored["lidar_to_image"][:, :, :3] / torch.tensor(
        [[width], [height], [1]], device=kernel_device
    )
    places, hit = project(anchors, projections)
    assert torch.equal(hit, stored["anchor_mask"].any(-1))
    torch.testing.assert_close(
        *[each[stored["anchor_mask"]] for each in (places, stored["reference_uv"])], atol=2e-5, rtol=0
    )

    shapes, names = golden["level_shapes"].tolist(), ("value", "offsets", "logits")
    value, offsets, logits = inputs = [stored[name].requires_grad_() for name in names]
    core = spatial_cross_attention(value, shapes, offsets, logits, anchors, projections, backend)
    grads = torch.autograd.grad(
        core, inputs, core.new_tensor(uniform("sca/cotangent", core.shape, spec["seed"]))
    )
    want = [stored["core"], *(stored[f"grad_{name}"] for name in names)]
    torch.testing.assert_close([core, *grads], want, atol=2e-5, rtol=0)

    module = CrossAttention(spec["embed"], spec["heads"], len(shapes), spec["points"], spec["anchors"])
    theirs = {"value": "value_proj", "offsets": "sampling_offsets", "logits": "attention_weights"}
    theirs = {ours: f"deformable_attention.{name}" for ours, name in theirs.items()} | {
        "output": "output_proj"
    }
    module.to(kernel_device).load_state_dict(
        {
            f"{ours}.{kind}": stored[f"param.{name}.{kind}"]
            for ours, name in theirs.items()
            for kind in ("weight", "bias")
        }
    )
    features = core.new_tensor(uniform("sca/features", (*value.shape[:3], spec["embed"]), spec["seed"]))
    output = module(stored["query"], features, shapes, anchors, projections, backend)
    torch.testing.assert_close(output, stored["output"], atol=2e-5, rtol=0)


@pytest.mark.parametrize("device", DEVICES)
def test_compiles_whole_and_follows_new_shapes(device):
    torch.compiler.reset()
    compiled = torch.compile(
        spatial_cross_attention, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager"
    )
    for case in (random_case(device), random_case(device, batch=3, queries=20, shapes=((4, 6), (3, 2)))):
        torch.testing.assert_close(
            with_gradients(compiled, case), with_gradients(oracle, case), atol=2e-5, rtol=1e-4
        )


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_opcheck(dtype):
    value, shapes, *rest = random_case("cuda").values()
    arguments = value.detach().to(dtype).requires_grad_(), *rest, *map(list, zip(*shapes, strict=True))
    assert set(torch.library.opcheck(torch.ops.flashbev.cross_attention, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"shapes": [(5, 7)]}, r"value must be \(B, N, 35, M, D\)"),
        ({"shapes": [5, 7]}, "shapes must list"),
        ({"shapes": torch.tensor([[5, 7], [2, 3]])}, "shapes must list .* Python integers"),
        ({"shapes": [(1, 1)] * 6}, "shapes must list 1 to 5"),
        ({"value": torch.zeros(2, 3, 41, 2, 5, dtype=torch.int32)}, "value must be a tensor of float32"),
        ({"value": torch.zeros(2, 65, 41, 2, 5)}, "the limits are 64 cameras"),
        ({"logits": torch.zeros(2, 13, 2, 6)}, r"logits must be \(2, 13, 2, 2\) by 1 to 128 points"),
        ({"offsets": torch.zeros(2, 13, 2, 2, 3, 3)}, r"offsets must be \(2, 13, 2, 2, 3, 2\)"),
        ({"offsets": torch.zeros(2, 13, 2, 2, 3, 2, device="meta")}, "offsets is on meta"),
        ({"anchors": torch.zeros(13, 3)}, r"anchors must be \(Q, A, 3\)"),
        ({"anchors": torch.zeros(13, 2, 3, requires_grad=True)}, "anchors requires a gradient"),
        ({"projections": torch.zeros(2, 3, 4, 4)}, r"projections must be \(2, 3, 3, 4\)"),
        ({"projections": torch.zeros(2, 3, 3, 4).half()}, "projections must be float32 or float64"),
        ({"backend": "cuda"}, "backend must be"),
    ],
)
def test_a_bad_argument_is_named(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        spatial_cross_attention(**random_case("cpu") | change)
