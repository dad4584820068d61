"""This is spatial cross-attention in plain PyTorch. As in BEVFormer, a camera's queries are padded."""

import torch
import torch.nn.functional as F
from torch import Tensor

MIN_DEPTH = 1e-5


def cross_attention(
    value: Tensor,
    offsets: Tensor,
    logits: Tensor,
    anchors: Tensor,
    projections: Tensor,
    heights: list[int],
    widths: list[int],
) -> Tensor:
    """See `flashbev_ops.spatial_cross_attention`."""
    batch, cameras, _, heads, channels = value.shape
    dtype = projections.dtype
    queries = logits.shape[1]
    points = logits.shape[4]
    uv, hit = project(anchors, projections)
    if torch.compiler.is_compiling() or not hit.numel():  # Static shapes need every query selected.
        selected = torch.arange(queries, device=hit.device).expand_as(hit)
    else:
        selected = hit.argsort(descending=True, stable=True)[..., : max(int(hit.sum(-1).max()), 1)]
    sample = torch.arange(batch, device=hit.device)[:, None, None]

    def rebatched(tensor: Tensor) -> Tensor:
        """Gather each camera's K selected queries, from (B, Q, M, ...) to (B * N * M, K, ...)."""
        if torch.compiler.is_exporting():
            return (
                tensor.transpose(1, 2)[:, None].expand(-1, cameras, *[-1] * (tensor.ndim - 1)).flatten(0, 2)
            )
        return tensor[sample, selected].transpose(2, 3).flatten(0, 2)

    share = (hit.to(dtype) / hit.sum(1, keepdim=True).clamp(min=1)).gather(2, selected)
    weights = logits.to(dtype).flatten(3).softmax(-1).view_as(logits)
    uv = uv.gather(2, selected[..., None, None].expand(-1, -1, -1, *uv.shape[3:]))
    uv = uv[..., torch.arange(points, device=hit.device) % anchors.shape[1], :]
    uv = (2 * uv - 1)[:, :, None].expand(-1, -1, heads, -1, -1, -1).flatten(0, 2)

    total = None
    maps = value.to(dtype).split([h * w for h, w in zip(heights, widths, strict=True)], dim=2)
    for level, (height, width) in enumerate(zip(heights, widths, strict=True)):
        pixel = torch.stack([uv.new_full((), 2 / width), uv.new_full((), 2 / height)])
        grid = uv + rebatched(offsets[:, :, :, level]).to(dtype) * pixel
        planes = maps[level].permute(0, 1, 3, 4, 2).reshape(batch * cameras * heads, channels, height, width)
        samples = F.grid_sample(planes, grid, align_corners=False)
        weighted = (samples * rebatched(weights[:, :, :, level])[:, None]).sum(-1)
        total = weighted if total is None else total + weighted
    assert total is not None
    per_camera = total.reshape(batch, cameras, heads * channels, selected.shape[2]).mT * share[..., None]
    if torch.compiler.is_exporting():  # Every camera lists all queries in order, so no scatter is needed.
        return per_camera.sum(1).to(value.dtype)
    index = selected.flatten(1)[..., None].expand(-1, -1, heads * channels)
    out = per_camera.new_zeros(batch, queries, heads * channels)
    return out.scatter_add(1, index, per_camera.flatten(1, 2)).to(value.dtype)


def visible_queries(anchors: Tensor, projections: Tensor) -> Tensor:
    """Return whether each camera sees each query (B, N, Q), by `spatial_cross_attention`'s rule."""
    return project(anchors, projections)[1]


def project(anchors: Tensor, projections: Tensor) -> tuple[Tensor, Tensor]:
    """Return each anchor's (u, v) in each camera (B, N, Q, A, 2), and which cameras see a query (B, N, Q).

    Elementwise products are used instead of a matmul, so that TF32 and autocast cannot lower the precision.
    """
    by_x, by_y, by_z, offset = projections[:, :, None, None].unbind(-1)
    x, y, z = anchors[..., None].unbind(-2)
    scaled, depth = (by_z * z + (by_y * y + (by_x * x + offset))).split([2, 1], dim=-1)
    uv = scaled / depth.clamp(min=MIN_DEPTH)
    seen = ((uv > 0) & (uv < 1) & (depth > MIN_DEPTH)).all(-1)
    # Larger coordinates would overflow the integer indices inside grid_sample.
    return uv.nan_to_num(-1e6).clamp(-1e6, 1e6), seen.any(-1)
