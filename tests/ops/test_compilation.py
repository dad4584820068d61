"""Every kernel compiles for three GPU generations, with the arguments that the ops really give it."""

import subprocess
import sys

import pytest

KERNELS = {
    "attend",
    "attend_backward",
    "gather",
    "scatter",
    "channels_last",
    "decode",
    "iou",
    "overlap",
    "greedy",
    "keep",
    "branch",
    "select",
}


@pytest.mark.parametrize("architecture", [80, 89, 90])
def test_kernels_compile(architecture):
    # Another process, because this one may have loaded Triton's interpreter.
    result = subprocess.run([sys.executable, __file__, str(architecture)], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert set(result.stdout.split()) == {f"{name}_kernel" for name in KERNELS}


def compile_instead_of_launching(architecture, report):
    from types import SimpleNamespace

    import triton
    from triton.backends.compiler import GPUTarget

    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)
    launch = triton.JITFunction.run

    def compile_only(*args, warmup, **kwargs):
        if "INTERPRETED" in kwargs:  # The tensors are on the CPU.
            kwargs["INTERPRETED"] = False
        report(launch(*args, warmup=True, **kwargs))

    triton.JITFunction.run = compile_only


def call_every_op():
    import torch

    from flashbev_det.models.heads.branches import Branches
    from flashbev_ops.attention.fused import cross_attention
    from flashbev_ops.branches.fused import pointwise_branches
    from flashbev_ops.decode.fused import decode_boxes
    from flashbev_ops.nms.fused import keep_best, pairwise_iou, suppress
    from flashbev_ops.selection.fused import select_candidates
    from flashbev_ops.view.fused import view_transform

    for dtype, channels, size, stack in (
        (torch.float32, 128, (56, 100), False),
        (torch.bfloat16, 37, (1, 1), True),
    ):
        torch.use_deterministic_algorithms(stack)
        features = torch.zeros(1, 6, channels, *size, dtype=dtype, requires_grad=True)
        axes = [-50, 50, 200, -50, 50, 200, -5, 5, 8]
        out = view_transform([features] * 2, [torch.zeros(1, 6, 3, 4)] * 2, axes, stack, 0.5)
        out.backward(torch.zeros_like(out))
        shapes = (1, 6, size[0] * size[1], 2, channels // 4), (1, size[0], 2, 1, 8, 2), (1, size[0], 2, 1, 8)
        learned = [torch.zeros(shape, dtype=dtype, requires_grad=True) for shape in shapes]
        out = cross_attention(
            *learned, torch.zeros(size[0], 4, 3), torch.zeros(1, 6, 3, 4), [size[0]], [size[1]]
        )
        out.backward(torch.zeros_like(out))
    for count in (1, 500):
        boxes, rows = torch.zeros(6, count, 5), torch.zeros(1, 6, count, dtype=torch.int32)
        decode_boxes(
            torch.zeros(1, 6, count, 10), rows, torch.zeros(1, count, 2).long(), [0, 0, 1, 1], [1, 1, 1]
        )
        pairwise_iou(boxes[0], boxes[0])
        suppress(boxes, rows[0] == 0, 0.2, min(count, 83))
        keep_best(torch.zeros(6, count, 9), rows[0] == 0, rows[0].float(), rows[0], 0.2, 83)
        select_candidates(
            torch.zeros(1, count, 10), None if count > 1 else rows[:, 0, 0], [1, 2, 2, 1, 2, 2], 500, 0.1
        )
        channels = 128 if count > 1 else 256
        weights = list(Branches(channels, 6, (2, 1, 3))._weights())
        pointwise_branches(torch.zeros(1, count, channels), weights, [2, 1, 3], rows if count > 1 else None)


if __name__ == "__main__":

    def report(kernel):
        assert kernel.asm["cubin"]
        assert kernel.metadata.shared <= 99 * 1024 or sys.argv[1] == "90", kernel.name  # What sm_89 has.
        print(kernel.name)

    compile_instead_of_launching(int(sys.argv[1]), report)
    call_every_op()
