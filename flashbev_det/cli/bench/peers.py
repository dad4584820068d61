"""Our kernels are timed beside those of spconv-triton and deformops, which are optional libraries.

Each peer has the same weights and the same precision, and whatever speed its own interface offers.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.util import find_spec

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from flashbev_det.cli.bench import attention, sparse
from flashbev_det.cli.bench.latency import Latency, device_time, latencies
from flashbev_det.cli.bench.tables import table, time_cell
from flashbev_det.cli.bench.workload import busy_lidar_model
from flashbev_det.core.errors import require
from flashbev_det.models.sparse.backbone import ConvNorm, VoxelBackbone
from flashbev_det.settings.training import RunSettings
from flashbev_ops import Sites, spatial_cross_attention
from flashbev_ops.lowlevel import visible_queries

INSTALLS = {
    "spconv_triton": "pip install spconv-triton",
    "deformops": "pip install deformops, on Python 3.12+",
}

_OURS = "ours"
_BOUNDS = {torch.float32: 2e-2, torch.float16: 0.25, torch.bfloat16: 0.25}  # Unrelated results differ by 1.
_EXPERIMENTAL = ("query_tiled_autotuned", "atomic_wide")  # Further Triton kernels of deformops.

Call = Callable[[], Sequence[Tensor]]


@dataclass(frozen=True)
class Work:
    name: str
    dtype: torch.dtype
    calls: dict[str, Call]  # Ours, and each form of the peer.


@dataclass(frozen=True)
class PeerRow:
    work: str
    form: str
    latency: Latency
    device_us: float  # The sum over its kernels and copies.
    error: float  # The largest difference of any result from ours, in relative norm.


def require_installed(experiments: Sequence[str]) -> None:
    for name, command in INSTALLS.items():
        require(
            name not in experiments or find_spec(name), f"the experiment {name} needs that library: {command}"
        )


def run_peers(works: Iterator[Work], repeats: int) -> list[PeerRow]:
    """Check and time each work. The check is each form's first call, in which it compiles and tunes."""
    torch.backends.cuda.matmul.allow_tf32 = False
    timed = [(work, differences(work), latencies(work.calls, repeats)) for work in works]
    return [  # The device's times come last, because the profiler slows every launch after it.
        PeerRow(work.name, form, times[form], device_time(call), errors[form])
        for work, errors, times in timed
        for form, call in work.calls.items()
    ]


def differences(work: Work) -> dict[str, float]:
    """Measure how far each form's results are from ours, and refuse one that computes something else."""
    ours = work.calls[_OURS]()
    errors = {_OURS: 0.0}
    for form in work.calls.keys() - {_OURS}:
        pairs = zip(work.calls[form](), ours, strict=True)
        errors[form] = (
            torch.stack([(got.float() - want).norm() / want.float().norm() for got, want in pairs])
            .max()
            .item()
        )
        if not errors[form] < _BOUNDS[work.dtype]:
            raise RuntimeError(
                f"{work.name}: {form} differs from ours by {errors[form]:.2g}, so it is not timed"
            )
    return errors


def format_peers(rows: list[PeerRow]) -> list[str]:
    ours = {row.work: row for row in rows if row.form == _OURS}
    cells = [
        [
            *(row.work, row.form, time_cell(row.latency)),
            f"{row.latency.time_us / ours[row.work].latency.time_us:.2f}x",
            f"{row.device_us:,.0f}",
            f"{row.device_us / ours[row.work].device_us:.2f}x",
            f"{row.latency.peak_mib:,.0f}",
            f"{row.error:.1e}" if row.form != _OURS else "-",
        ]
        for row in rows
    ]
    headers = "Work", "Form", "Latency µs", "Ratio", "Device µs", "Device ratio", "Peak MiB", "Difference"
    return ["A peer beside our kernels. A ratio above 1 means that ours are faster.", table(cells, headers)]


def sparse_works(run: RunSettings, root: str | None) -> Iterator[Work]:
    """Give VoxelNeXt's backbone in float16 on each cloud. Every call builds its neighbour tables anew."""
    for name, batch, settings in sparse.each_cloud(run, root):
        branch = busy_lidar_model(settings, batch.frame).branches["lidar"]
        voxels, sites = branch.voxels(batch.frame.lidar)
        yield from backbone_works(f"{name}, {len(voxels):,} voxels", branch.backbone, voxels, sites)


def backbone_works(name: str, backbone: VoxelBackbone, voxels: Tensor, sites: Sites) -> Iterator[Work]:
    def forward(network: nn.Module) -> list[Tensor]:
        with torch.autocast(voxels.device.type, torch.float16):
            return [network(*sparse.without_tables(voxels, sites), "fused")[0]]

    def with_backward(network: nn.Module) -> list[Tensor]:
        [rows] = forward(network)
        gradients = torch.autograd.grad(rows, list(network.parameters()), cotangent.to(rows.dtype))
        return [rows, torch.cat([each.flatten() for each in gradients])]

    infer = torch.inference_mode()(forward)
    # It is small enough that no gradient overflows in float16.
    cotangent = torch.randn(infer(backbone.eval())[0].shape, device=voxels.device) / 64
    for label, call, ours in (
        ("forward", infer, backbone),
        ("with backward", with_backward, deepcopy(backbone).train()),
    ):
        calls: dict[str, Call] = {
            _OURS: partial(call, ours),
            "spconv-triton": partial(call, _on_spconv_triton(ours)),
        }
        yield Work(f"{name}, {label}", torch.float16, calls)


def _on_spconv_triton(backbone: VoxelBackbone) -> nn.Module:
    """Copy a backbone with the peer's convolutions. Its first stays in float32, as ours does."""
    peer = deepcopy(backbone)
    for name, layer in list(peer.named_modules()):
        if isinstance(layer, ConvNorm):
            peer.set_submodule(name, _PeerConvNorm(layer, torch.float32 if name == "stem" else torch.float16))
    return peer


class _PeerConvNorm(nn.Module):
    """This is `ConvNorm` on spconv-triton. For inference it is cast once, with the norm folded into it."""

    def __init__(self, layer: ConvNorm, dtype: torch.dtype) -> None:
        super().__init__()
        self.tensor = import_module("spconv_triton.pytorch").SparseConvTensor
        self.dtype = dtype
        weight = layer.conv.weight
        window = layer.conv.window
        norm = layer.norm
        sizes = len(window.kernel), weight.shape[-1], len(weight), *map(list, window[:3])
        kind = {"subm": True, "indice_key": "submanifold"} if window.submanifold else {}
        self.conv = import_module("spconv_triton.pytorch.conv").SparseConvolution(*sizes, bias=False, **kind)
        self.conv.weight = weight
        self.norm: nn.Module = nn.Identity()
        if layer.training:
            self.norm = nn.BatchNorm1d(len(weight), norm.eps, device=weight.device)
            self.norm.load_state_dict(norm.state_dict())
        else:
            statistics = norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
            self.conv.weight, self.conv.bias = fuse_conv_bn_weights(weight, None, *statistics)
            self.conv.to(dtype)
        self.train(layer.training)

    def forward(
        self, rows: Tensor, sites: Sites, backend: str, residual: Tensor | None = None
    ) -> tuple[Tensor, Sites]:
        layout = sites.indices, list(sites.shape), sites.batch
        result = self.conv(self.tensor(rows.to(self.dtype), *layout, indice_dict=sites.tables.get("peer")))
        if self.conv.subm:
            sites.tables["peer"] = result.indice_dict
        else:  # Its new sites come in the order of ours.
            sites = Sites(result.indices, result.spatial_shape, sites.batch)
        rows = self.norm(result.features)
        return (rows if residual is None else rows.add_(residual)).relu_(), sites


def attention_works(device: torch.device) -> Iterator[Work]:
    """Give BEVFormer-base's layer in two precisions."""
    kernels = _deformops_kernels()
    for dtype in (torch.float32, torch.bfloat16):
        yield from layer_works(kernels, dtype, device)


def _deformops_kernels() -> dict[str, Callable[..., Tensor]]:
    """Give deformops' default, its tuned and wide kernels, and its CUDA kernel if that has been built."""
    registry = import_module("deformops.registry")
    errors = import_module("deformops.core.errors")
    kernels: dict[str, Callable[..., Tensor]] = {"deformops": registry.msda}
    for name in _EXPERIMENTAL:
        kernels[f"deformops, {name}"] = import_module(
            f"deformops.backends.triton.experimental.msda_{name}"
        ).forward
    with suppress(errors.KernelUnavailableError, errors.NoBackendError):
        registry.msda.load(registry.Backend.CUDA)
        kernels["deformops, CUDA"] = partial(registry.msda, backend=registry.Backend.CUDA)
    return kernels


def layer_works(
    kernels: dict[str, Callable[..., Tensor]], dtype: torch.dtype, device: torch.device
) -> Iterator[Work]:
    layer = _Layer(device)
    pixels = sum(height * width for height, width in attention.SHAPES)
    features = torch.randn(
        attention.CAMERAS, pixels, layer.width, device=device, dtype=dtype, requires_grad=True
    )
    queries = torch.randn(len(layer.anchors), layer.width, device=device, dtype=dtype, requires_grad=True)
    precision = torch.autocast(device.type, dtype, enabled=dtype != torch.float32)
    name = str(dtype).removeprefix("torch.")

    forms = {_OURS: layer.ours} | {form: partial(layer.theirs, kernel) for form, kernel in kernels.items()}
    forwards = {form: partial(precision(call), features, queries) for form, call in forms.items()}
    inputs = [features, queries, *layer.parameters()]
    cotangent = torch.randn_like(queries)
    yield Work(
        f"layer in {name}, forward",
        dtype,
        {form: partial(_inferred, call) for form, call in forwards.items()},
    )
    backward = partial(torch.autograd.grad, inputs=inputs, grad_outputs=cotangent, retain_graph=True)
    yield Work(
        f"layer in {name}, backward",
        dtype,
        {form: partial(backward, call()) for form, call in forwards.items()},
    )


@torch.no_grad()
def _inferred(forward: Callable[[], Tensor]) -> list[Tensor]:
    return [forward()]


class _Layer(nn.Module):
    """This is BEVFormer's spatial cross-attention for one sample, with its four linear layers.

    The peer runs it as BEVFormer does, on each camera's queries, padded to one length. Which those are and
    where they project to is worked out beforehand, which spares the peer work that our op does in each call.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.width = attention.HEADS * attention.CHANNELS
        self.points = attention.HEADS, len(attention.SHAPES), attention.BASE_POINTS
        self.value = nn.Linear(self.width, self.width)
        self.offsets = nn.Linear(self.width, 2 * math.prod(self.points))
        self.logits = nn.Linear(self.width, math.prod(self.points))
        self.out = nn.Linear(self.width, self.width)
        self.to(device)
        offsets = attention.initial_offsets(attention.BASE_POINTS, device)
        self.offsets.bias.data.copy_(offsets.expand(*self.points, 2).flatten())

        self.anchors, self.projections = attention.geometry(device)
        [hit] = visible_queries(self.anchors, self.projections)
        projected = torch.einsum("nij,qaj->nqai", self.projections[0], F.pad(self.anchors, (0, 1), value=1))
        uv = (projected[..., :2] / projected[..., 2:].clamp(min=1e-5)).clamp(-1e3, 1e3)
        self.selected = hit.argsort(descending=True, stable=True)[:, : int(hit.sum(1).max())]
        self.share = (hit / hit.sum(0).clamp(min=1)).gather(1, self.selected)[..., None]
        own = uv[torch.arange(len(uv), device=device)[:, None], self.selected]
        self.references = own.repeat(1, 1, attention.BASE_POINTS // own.shape[2], 1)[:, :, None, None]
        self.shapes = torch.tensor(attention.SHAPES, device=device)
        self.starts = self.shapes.prod(1).cumsum(0) - self.shapes.prod(1)
        self.pixel = 1 / self.shapes.flip(1)[:, None]

    def ours(self, features: Tensor, queries: Tensor) -> Tensor:
        value, offsets, logits = [each[None] for each in self._projected(features, queries)]
        geometry = self.anchors, self.projections
        return self.out(spatial_cross_attention(value, attention.SHAPES, offsets, logits, *geometry)[0])

    def theirs(self, kernel: Callable[..., Tensor], features: Tensor, queries: Tensor) -> Tensor:
        rows = self.selected.flatten()
        value, offsets, logits = self._projected(
            features, queries.index_select(0, rows).view(*self.selected.shape, -1)
        )
        places = torch.addcmul(self.references, offsets, self.pixel)
        found = kernel(value, self.shapes, self.starts, places, logits, softmax=True)
        shares = found.to(queries.dtype) * self.share.to(queries.dtype)
        return self.out(torch.zeros_like(queries).index_add_(0, rows, shares.flatten(0, 1)))

    def _projected(self, features: Tensor, queries: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return (
            self.value(features).unflatten(-1, (attention.HEADS, -1)),
            self.offsets(queries).unflatten(-1, (*self.points, 2)),
            self.logits(queries).unflatten(-1, self.points),
        )
