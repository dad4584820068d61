"""The ops between a network's convolutions, and the warp of images, against PyTorch's own layers."""

import pytest
import torch
import torch.nn.functional as F

from flashbev_ops.lowlevel import NormState, normalize, upsample_twice, warp_images

ACTIVATIONS = {None: lambda values: values, "relu": F.relu, "gelu": F.gelu}


def rows_of_channels(shape, device, dtype=torch.float32):
    values = torch.randn(shape[0], *shape[2:], shape[1], device=device).movedim(-1, 1)
    return values.to(dtype).requires_grad_()


def doubles(tensors):
    return [each.detach().double().requires_grad_(each.requires_grad) for each in tensors]


def assert_near(got, want, bound):
    for own, other in zip(got, want, strict=True):
        assert (own.double() - other).norm() <= bound * other.norm()


def with_gradients(result, inputs, grad):
    return result, *torch.autograd.grad(result, inputs, grad.to(result.dtype))


def batch_state(channels, device):
    scale, shift = [torch.randn(channels, device=device, requires_grad=True) for _ in range(2)]
    mean, variance = torch.randn(channels, device=device), 1 + torch.rand(channels, device=device)
    return NormState(1e-3, scale, shift, mean, variance, 0.1, torch.tensor(0, device=device))


@pytest.mark.parametrize(
    ("shape", "activation", "dtype", "bound"),
    [
        ((3, 70, 5, 7), "relu", torch.float32, 1e-5),
        ((300, 5), "gelu", torch.float32, 1e-5),
        ((2, 16, 9, 31), None, torch.float16, 2e-3),
    ],
)
def test_a_batch_norm_with_its_sum_and_activation(device, shape, activation, dtype, bound):
    values, residual = rows_of_channels(shape, device, dtype), rows_of_channels(shape, device, dtype)
    grad = torch.randn(shape, device=device).to(dtype)
    norm = batch_state(shape[1], device)
    inputs = values, residual, norm.scale, norm.shift
    *exact, mean, variance = doubles([*inputs, norm.mean, norm.variance])
    want = F.batch_norm(exact[0], mean, variance, *exact[2:], True, 0.1, 1e-3) + exact[1]
    got = normalize(values, norm, residual, activation)
    assert got.dtype == dtype and norm.calls == 1
    want = with_gradients(ACTIVATIONS[activation](want), exact, grad)
    assert_near(with_gradients(got, inputs, grad), want, bound)
    assert_near([norm.mean, norm.variance], [mean, variance], bound)


def test_an_instance_norm_keeps_its_samples_apart(device):
    values = rows_of_channels((3, 9, 20, 17), device)
    values.data += torch.arange(3, device=device).view(3, 1, 1, 1)
    grad = torch.randn_like(values)
    [exact] = doubles([values])
    want = with_gradients(F.gelu(F.instance_norm(exact.contiguous())), [exact], grad)
    assert_near(with_gradients(normalize(values, NormState(1e-5), None, "gelu"), [values], grad), want, 1e-4)


def test_the_kernels_keep_a_small_variance_beside_a_large_mean(kernel_device):
    values = 1000 + rows_of_channels((500, 4), kernel_device)
    got = normalize(values, batch_state(4, kernel_device)._replace(scale=None, shift=None))
    assert_near([got], [F.batch_norm(values.double(), None, None, training=True, eps=1e-3)], 1e-4)


@pytest.mark.parametrize("count", [0, 1, 37])
def test_rows_outside_the_mask_have_no_effect(device, count):
    values = rows_of_channels((90, 6), device)
    mask = torch.randperm(90, device=device) < count
    values.data[~mask] = torch.nan
    grad = torch.randn_like(values)
    norm = batch_state(6, device)
    *exact, mean, variance = doubles([values, norm.scale, norm.shift, norm.mean, norm.variance])
    want = torch.zeros_like(exact[0])
    want[mask] = F.batch_norm(exact[0][mask], mean, variance, *exact[1:], count > 1, 0.1, 1e-3).relu()
    got = with_gradients(normalize(values, norm, None, "relu", mask), [values, norm.scale, norm.shift], grad)
    assert_near([*got, norm.mean, norm.variance], [*with_gradients(want, exact, grad), mean, variance], 1e-4)


@pytest.mark.parametrize("shape", [(2, 70, 3, 5), (1, 3, 1, 1)])
def test_upsampling_equals_bilinear_interpolation(kernel_device, shape):
    maps = rows_of_channels(shape, kernel_device)
    got = upsample_twice(maps)
    grad = torch.randn(got.shape, device=kernel_device)
    [exact] = doubles([maps])
    want = with_gradients(F.interpolate(exact, scale_factor=2, mode="bilinear"), [exact], grad)
    assert_near(with_gradients(got, [maps], grad), want, 1e-6)


@pytest.mark.parametrize("size", [(10, 14), (30, 44)])
def test_a_warp_that_only_scales_is_an_antialiased_resize(device, size):
    images = torch.randint(256, (2, 3, 23, 37), dtype=torch.uint8, device=device)
    down, across = 23 / size[0], 37 / size[1]
    warp = torch.tensor([[across, 0, (across - 1) / 2], [0, down, (down - 1) / 2]], device=device)
    colours = torch.tensor([[0, 1, 0, 0], [0.5, 0, 0.5, -20], [0, 0, 2, 0]], device=device)
    got = warp_images(images, warp.expand(2, 2, 3), colours.expand(2, 3, 4), size, "fused")
    red, green, blue = F.interpolate(images.float(), size, mode="bilinear", antialias=True).unbind(1)
    want = torch.stack([green, (red + blue) / 2 - 20, 2 * blue], 1).clamp(0, 255)
    assert (got - want)[..., 1:-1, 1:-1].abs().max() < 0.51


def test_a_warp_that_turns_is_bilinear_sampling_with_black_around(device):
    images = torch.randint(256, (1, 3, 23, 37), dtype=torch.uint8, device=device)
    warp = torch.tensor([[[0.8, -0.6, 4.3], [0.6, 0.8, -7.1]]], device=device)
    got = warp_images(images, warp, torch.eye(3, 4, device=device)[None], (30, 40), "fused")
    y, x = torch.meshgrid(torch.arange(30.0), torch.arange(40.0), indexing="ij")
    places = torch.stack([x, y, torch.ones_like(x)], -1) @ warp[0].cpu().T
    grid = 2 * places / torch.tensor([36, 22]) - 1
    want = F.grid_sample(images.float().cpu(), grid[None], align_corners=True)
    assert (got.cpu() - want).abs().max() < 0.51 and (want == 0).any()
