"""Every kernel compiles within six GPUs' resources, with the arguments that the ops really give it."""

import sys

import pytest
from forks import output_of

KERNELS = {"attend", "attend_backward", "gather", "scatter", "channels_last", "decode", "iou", "overlap"}
KERNELS |= {"greedy", "keep", "branch", "select", "indices", "reach", "table", "convolve", "weight_gradient"}
KERNELS |= {"point_keys", "voxel_starts", "voxel_means", "doubling", "warp", "normalize", "norm_sums"}
KERNELS |= {"norm_moments", "norm_gradient_sums", "norm_totals", "norm_gradient", "sum_rows"}
SHARED_KIB = {75: 64, 80: 163, 89: 99, 90: 227, 100: 227, 120: 99}  # The most that a block can have.
TENSOR_MEMORY_COLUMNS = 512  # Only sm_100 has any.


@pytest.mark.parametrize("architecture", SHARED_KIB)
def test_kernels_compile(tmp_path, architecture):
    # Another process, because this one may have loaded Triton's interpreter.
    compiled = output_of(tmp_path, __file__, architecture).split()
    roomy = {"halves", "narrow_convolve"} if SHARED_KIB[architecture] > 100 else set()
    assert set(compiled) == {f"{name}_kernel" for name in KERNELS | roomy}


def compile_instead_of_launching(architecture, report):
    from types import SimpleNamespace

    import triton
    from triton.backends.compiler import GPUTarget

    import flashbev_ops.launch

    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)
    flashbev_ops.launch.architecture_of = lambda tensor: architecture
    launch = triton.JITFunction.run

    def compile_only(*args, warmup, **kwargs):
        if "INTERPRETED" in kwargs:  # The tensors are on the CPU.
            kwargs["INTERPRETED"] = False
        report(launch(*args, warmup=True, **kwargs))

    triton.JITFunction.run = compile_only


def call_every_op(variants):
    """`variants` picks from the two sets of arguments of the kernels that are slowest to compile."""
    import torch

    from flashbev_det.models.heads.branches import Branches
    from flashbev_ops.attention.fused import cross_attention
    from flashbev_ops.branches.fused import pointwise_branches
    from flashbev_ops.decode.fused import decode_boxes
    from flashbev_ops.nms.fused import keep_best, pairwise_iou, suppress
    from flashbev_ops.selection.fused import select_candidates
    from flashbev_ops.view.fused import depth_view_transform, view_transform

    for dtype, channels, size, stack in (
        (torch.float32, 128, (56, 100), False),
        (torch.bfloat16, 37, (1, 2), True),
    )[variants]:
        torch.use_deterministic_algorithms(stack)
        features = torch.zeros(1, 6, channels, *size, dtype=dtype, requires_grad=True)
        axes = [-50, 50, 200, -50, 50, 200, -5, 5, 8]
        out = view_transform([features] * 2, [torch.zeros(1, 6, 3, 4)] * 2, axes, stack, 0.5)
        out.backward(torch.zeros_like(out))
        depth = torch.zeros(1, 6, 64, *size, dtype=dtype, requires_grad=True)
        out = depth_view_transform(
            [features], [torch.zeros(1, 6, 3, 4)], axes, stack, 0.5, [depth], 1.0, 64.0
        )
        out.backward(torch.zeros_like(out))
        shapes = (1, 6, size[0] * size[1], 2, channels // 4), (1, size[0], 2, 1, 8, 2), (1, size[0], 2, 1, 8)
        learned = [torch.zeros(shape, dtype=dtype, requires_grad=True) for shape in shapes]
        out = cross_attention(
            *learned, torch.zeros(size[0], 4, 3), torch.zeros(1, 6, 3, 4), [size[0]], [size[1]]
        )
        out.backward(torch.zeros_like(out))
    for counts in (None, torch.zeros(1, dtype=torch.int32))[variants]:
        select_candidates(
            torch.zeros(1, 500 if counts is None else 1, 10), counts, [1, 2, 2, 1, 2, 2], 500, 0.1
        )
    for count in (1, 500):
        boxes, rows = torch.zeros(6, count, 5), torch.zeros(1, 6, count, dtype=torch.int32)
        codes = torch.zeros(1, 6, count, 10 if count == 1 else 13)
        decode_boxes(codes, rows, torch.zeros(1, count, 2).long(), [0, 0, 1, 1], [1, 1, 1])
        pairwise_iou(boxes[0], boxes[0])
        suppress(boxes, rows[0] == 0, 0.2, min(count, 83))
        keep_best(torch.zeros(1, 6, count, 9), rows == 0, rows.float(), rows, 0.2, 83)
        channels = 128 if count > 1 else 256
        weights = list(Branches(channels, 6, (2, 1, 3))._weights())
        pointwise_branches(torch.zeros(1, count, channels), weights, [2, 1, 3], rows if count > 1 else None)


def call_the_sparse_ops():
    import torch

    from flashbev_ops.sparse import fused, tables
    from flashbev_ops.sums.fused import sum_rows
    from flashbev_ops.voxels import fused as voxels

    indices, keys = torch.zeros(9, 4, dtype=torch.int32), torch.zeros(9, dtype=torch.int64)
    shape, geometry = [5, 5, 5], [3, 3, 3, 2, 2, 2, 1, 1, 1]
    tables.indices_of(keys, shape)
    for variant in (False, True):
        tables.reach(indices, 1, shape, shape, geometry, variant)
        optional = (keys, keys[0] == 0) if variant else (None, None)
        tables.neighbour_table(indices, keys, *optional, 1, shape, shape, geometry, variant)
        voxels.voxel_starts(keys.int(), keys, keys.int() if variant else None, 9, 125, 5, variant)
    voxels.point_keys(torch.zeros(1, 9, 5), 5, shape, [0.0, 0, 0, 1, 1, 1])
    voxels.voxel_means(torch.zeros(1, 9, 5), keys.int(), keys, keys, 125, 10)
    sum_rows(torch.zeros(9, 128, dtype=torch.bfloat16, requires_grad=True), indices).sum().backward()
    half, full, many = torch.bfloat16, torch.float32, 2**17  # Many sites get tall tiles, and few deep ones.
    cases = (full, 8, many), (half, 16, many), (full, 128, many), (half, 128, many), (half, 128, 4000)
    for dtype, channels, count in cases:
        table = torch.empty(28, count, dtype=torch.int32)
        features, weight = torch.empty(count, channels, dtype=dtype), torch.empty(channels, 3, 3, 3, channels)
        fused.sparse_convolve(features, weight, table, False, None, features, True, *[keys.float()] * 4)
        fused.sparse_weight_gradient(features, features, table)


def call_the_layers():
    import torch

    from flashbev_ops.norm.fused import Normalize
    from flashbev_ops.norm.state import NormState
    from flashbev_ops.upsample.fused import Doubling
    from flashbev_ops.warp.fused import warp_images

    maps = torch.zeros(2, 4, 4, 64, dtype=torch.bfloat16).movedim(-1, 1).requires_grad_()
    weights = [torch.ones(64, requires_grad=True) for _ in range(2)]
    batch = NormState(1e-5, *weights, torch.zeros(64), torch.ones(64), 0.1, torch.tensor(0))
    Normalize.apply(maps, *weights, maps, batch, "relu", torch.ones(2).bool()).backward(maps)
    Normalize.apply(maps, None, None, None, NormState(1e-5), "gelu", None).backward(maps)
    Doubling.apply(maps).sum().backward()
    warp_images(torch.zeros(1, 3, 9, 9).byte(), torch.zeros(1, 2, 3), torch.zeros(1, 3, 4), (4, 4))


if __name__ == "__main__":
    architecture = int(sys.argv[1])

    def report(kernel):
        assert kernel.asm["cubin"]
        assert kernel.metadata.shared <= SHARED_KIB[architecture] * 1024, (
            kernel.name,
            kernel.metadata.shared,
        )
        assert (kernel.metadata.tmem_size or 0) <= TENSOR_MEMORY_COLUMNS, kernel.name
        print(kernel.name)

    compile_instead_of_launching(architecture, report)
    # The oldest GPUs get the half-precision variants, since they lack instructions for those.
    call_every_op({90: slice(None), 75: slice(1, None)}.get(architecture, slice(1)))
    call_the_sparse_ops()
    call_the_layers()
