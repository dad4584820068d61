"""Spatial cross-attention in plain PyTorch. As in BEVFormer, each camera gets a padded list of queries."""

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
    (batch, cameras, _, heads, channels), dtype = value.shape, projections.dtype
    queries, points = logits.shape[1], logits.shape[4]
    places, hit = project(anchors, projections)
    if torch.compiler.is_compiling() or not hit.numel():  # A graph cannot count, so it lists every query.
        listed = torch.arange(queries, device=hit.device).expand_as(hit)
    else:
        listed = hit.argsort(descending=True, stable=True)[..., : max(int(hit.sum(-1).max()), 1)]
    sample = torch.arange(batch, device=hit.device)[:, None, None]

    def rebatched(tensor: Tensor) -> Tensor:
        """(B, Q, M, ...) to (B * N * M, K, ...)."""
        return tensor[sample, listed].transpose(2, 3).flatten(0, 2)

    share = (hit.to(dtype) / hit.sum(1, keepdim=True).clamp(min=1)).gather(2, listed)
    weights = logits.to(dtype).flatten(3).softmax(-1).view_as(logits)
    places = places.gather(2, listed[..., None, None].expand(-1, -1, -1, *places.shape[3:]))
    places = places[..., torch.arange(points, device=hit.device) % anchors.shape[1], :]
    places = (2 * places - 1)[:, :, None].expand(-1, -1, heads, -1, -1, -1).flatten(0, 2)

    total, maps = None, value.to(dtype).split([h * w for h, w in zip(heights, widths, strict=True)], dim=2)
    for level, (height, width) in enumerate(zip(heights, widths, strict=True)):
        pixel = torch.stack([places.new_full((), 2 / width), places.new_full((), 2 / height)])
        grid = places + rebatched(offsets[:, :, :, level]).to(dtype) * pixel
        planes = maps[level].permute(0, 1, 3, 4, 2).reshape(batch * cameras * heads, channels, height, width)
        samples = F.grid_sample(planes, grid, align_corners=False)
        weighted = (samples * rebatched(weights[:, :, :, level])[:, None]).sum(-1)
        total = weighted if total is None else total + weighted
    assert total is not None
    rows = total.reshape(batch, cameras, heads * channels, listed.shape[2]).mT * share[..., None]
    index = listed.flatten(1)[..., None].expand(-1, -1, heads * channels)
    return (
        rows.new_zeros(batch, queries, heads * channels)
        .scatter_add(1, index, rows.flatten(1, 2))
        .to(value.dtype)
    )


def project(anchors: Tensor, projections: Tensor) -> tuple[Tensor, Tensor]:
    """Each anchor's (u, v) in each camera (B, N, Q, A, 2), and which cameras count for a query (B, N, Q).

    Elementwise products keep TF32 and autocast away from the geometry.
    """
    by_x, by_y, by_z, offset = projections[:, :, None, None].unbind(-1)
    x, y, z = anchors[..., None].unbind(-2)
    scaled, depth = (by_z * z + (by_y * y + (by_x * x + offset))).split([2, 1], dim=-1)
    places = scaled / depth.clamp(min=MIN_DEPTH)
    seen = ((places > 0) & (places < 1) & (depth > MIN_DEPTH)).all(-1)
    # Further out, a sampler's integers would overflow.
    return places.nan_to_num(-1e6).clamp(-1e6, 1e6), seen.any(-1)
