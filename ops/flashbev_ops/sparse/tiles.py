"""The matrix products' tile sizes and arithmetic are chosen here. They were tuned by sweeps on an H100."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from flashbev_ops import launch
from flashbev_ops.backend import blocks, power_of_two

_ROOMY = (80, 90, 100, 103)  # The architectures with well over 100 KiB of shared memory for a block.
# From this many multiplications on, float16 halves save the GPU more time than their launch costs the host.
_HALVES_FROM = 5.5e9


class Tiles(NamedTuple):
    """The first four are a kernel's last arguments."""

    precision: str
    rows: int
    outputs: int
    channels: int
    warps: int
    stages: int
    is_narrow: bool = False  # Whether a convolution takes `narrow_convolve_kernel`.


def convolution_tiles(features: Tensor, rows: int, channels: int, outputs: int, taps: int) -> Tiles:
    """Choose the tiles for a result of (rows, outputs)."""
    arithmetic = architecture, _, _, precision = _arithmetic(features, channels)
    is_long = channels >= 64 and rows * taps * channels * outputs >= _HALVES_FROM
    if is_long and precision == "three passes" and architecture in _ROOMY:
        return Tiles("halves", 64, _block(outputs, 128), 32 if outputs > 64 else 64, 4, 5)
    amount = sum(1 for fewest in (3000, 2**13, 2**15, 2**17) if rows >= fewest)
    return _convolution_tiles(*arithmetic, amount, outputs)


def gradient_tiles(
    features: Tensor, rows: int, channels: int, outputs: int, taps: int
) -> tuple[Tiles, int, int]:
    """Choose the weight gradient's tiles, their number, and how many of the rows one program sums."""
    tiles = _gradient_tiles(*_arithmetic(features, channels), outputs)
    count = taps * blocks(channels, tiles.channels) * blocks(outputs, tiles.outputs)
    # Enough programs to fill the GPU, but no more, since each one's sum is written out and read again.
    is_largest = tiles.outputs == tiles.channels == 128  # Two fit each of some 120 multiprocessors.
    shares = blocks(240 if is_largest else {1: 4000, 2: 1500, 4: 500}[tiles.warps], count)
    return tiles, count, max(256, blocks(rows, shares * tiles.rows) * tiles.rows)


def _arithmetic(features: Tensor, channels: int) -> tuple[int, int, int, str]:
    """Return the architecture, the input channels, the bytes of a value, and how to multiply."""
    architecture = launch.architecture_of(features)
    if features.dtype != torch.float32:
        return architecture, channels, 2, "tf32" if architecture else "interpreted"
    if architecture < 80:  # There is no TF32.
        return architecture, channels, 4, "ieee"
    # Few channels are usually raw coordinates, which TF32 would round by centimetres.
    rounds = channels > 8 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return architecture, channels, 4, "tf32" if rounds else "three passes"


@cache
def _convolution_tiles(
    architecture: int, channels: int, size: int, precision: str, amount: int, outputs: int
) -> Tiles:
    """A small `amount` of rows gets small tiles, so that there are enough programs."""
    is_narrow = channels <= 16 and outputs <= 32
    if not architecture:  # The interpreter's time goes by the number of steps.
        return Tiles(precision, 128, _block(outputs, 128), _block(channels, 128), 4, 1, is_narrow)
    block_c = _block(channels, 128 // size)
    if architecture not in _ROOMY:
        return Tiles(precision, 64, _block(outputs, 64), block_c, 4, 3)
    if is_narrow:
        rows = 64 if precision == "tf32" and amount >= 3 else 32
        return Tiles(precision, rows, _block(outputs, 32), block_c, 1, 1, is_narrow)
    if size == 2 and amount < 2:  # A few programs wait for each step's loads, so their steps are long.
        block_c = _block(channels, 128)
    block_o = _block(outputs, (32, 64, 256 // size, 128, 128)[amount])
    is_tall = block_o in (32, 64) and amount >= (3 if size == 2 else 4)
    if (block_o, block_c, size, amount) == (32, 32, 2, 4):
        return Tiles(precision, 256, block_o, block_c, 4, 5)
    return Tiles(precision, 128 if is_tall else 64, block_o, block_c, 2 if block_o == 16 else 4, 5)


@cache
def _gradient_tiles(architecture: int, channels: int, size: int, precision: str, outputs: int) -> Tiles:
    is_large = architecture in (0, *_ROOMY) and size == 2
    block_o, block_c = [_block(each, 128 if is_large else 64) for each in (outputs, channels)]
    if max(block_o, block_c) <= 32:
        return Tiles(precision, 128 // size, block_o, block_c, 1, 3)
    if not is_large:  # With four warps, Hopper's instructions would need float32 operands transposed first.
        return Tiles(precision, 32, block_o, block_c, 2, 3)
    return Tiles(precision, 128 if max(block_o, block_c) == 64 else 64, block_o, block_c, 4, 5)


def _block(size: int, limit: int) -> int:
    """A tensor core's step is 16 wide."""
    return max(16, power_of_two(size, limit))
