"""This op resizes, moves and recolours decoded images in one pass, as training's augmentation asks."""

from torch import Tensor

from flashbev_ops.backend import HAS_TRITON, Backend, uses_kernels
from flashbev_ops.warp import tensorized

if HAS_TRITON:
    from flashbev_ops.warp import fused


def warp_images(
    images: Tensor, source_from_target: Tensor, colours: Tensor, size: tuple[int, int], backend: Backend
) -> Tensor:
    """Warp images through a triangle filter, which is as wide as a pixel of the coarser of the two images.

    So without a turn this equals a bilinear resize with antialiasing. The result fades to black over one such
    pixel at the source's edge, and is recoloured after that.

    Args:
        images: (N, 3, H, W) uint8.
        source_from_target: (N, 2, 3) float32, between pixels whose centres are at integers.
        colours: (N, 3, 4) float32, which take (red, green, blue, 1) to the result's colour.
        size: The result's height and width.
    """
    form = fused if uses_kernels(backend, images.device) else tensorized
    return form.warp_images(images, source_from_target, colours, size)
