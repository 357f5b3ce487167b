"""`interpolate` picks and blends the very pixels that eager does."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_close, assert_like_eager

import explorer
from explorer import dynamic

LINEAR = {1: "linear", 2: "bilinear", 3: "trilinear"}


def image(*shape, dtype=torch.float32):
    return (torch.rand(shape) * 256).to(dtype)


@pytest.mark.long_cases("vulkan")
def test_factors_that_keep_or_double_a_size(device):
    """Eager has one kernel for small images and another for the rest, and they differ here."""

    def model(*images):
        cases = itertools.product(images, ("nearest", "nearest-exact", "linear"))
        return [
            F.interpolate(
                x,
                scale_factor=(2.05, 1.05, 0.7)[: x.dim() - 2],
                mode=LINEAR[x.dim() - 2] if mode == "linear" else mode,
            )
            for x, mode in cases
        ]

    shapes = (1, 2, 17), (1, 2, 13, 11), (1, 1, 19, 140), (1, 1, 13, 11, 3)
    assert_like_eager(model, *(image(*shape) for shape in shapes), device=device)


def test_the_layout_and_the_dtype_choose_pixels_as_in_eager():
    def model(x):
        last = x.contiguous(memory_format=torch.channels_last)
        options = {"scale_factor": (1.05, 1.7)}, {"size": (22, 123)}
        return [
            F.interpolate(y, **o) for y in (x, last, x.double(), last.double()) for o in options
        ]

    assert_like_eager(model, image(1, 4, 13, 82), rtol=0, atol=0)


@pytest.mark.long_cases("vulkan")
def test_bytes_are_blended_in_fixed_point(device):
    def model(x):
        return (
            F.interpolate(x, scale_factor=(1.05, 2.3), mode="bilinear"),
            F.interpolate(x, size=(5, 20), mode="bicubic"),
            F.interpolate(x, size=(9, 1), mode="bilinear", align_corners=True),
        )

    assert_like_eager(model, image(1, 3, 12, 7, dtype=torch.uint8), device=device)


@pytest.mark.long_cases("vulkan")
def test_gradients(device):
    def model(x):
        x = x.detach().requires_grad_()
        options = ((1.05, 2.05), "nearest"), ((0.6, 1.5), "bilinear"), (1.05, "bicubic")
        resized = [F.interpolate(x, scale_factor=factor, mode=mode) for factor, mode in options]
        return [torch.autograd.grad(y, x, y.detach())[0] for y in resized]

    assert_like_eager(model, torch.rand(2, 2, 13, 11), device=device)


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "area"])
@pytest.mark.long_cases(but="cpu-nearest")
def test_a_dynamic_image(mode, device):
    def model(x):
        resized = F.interpolate(x, scale_factor=(1.15, 2), mode=mode)
        return resized, F.interpolate(resized, size=x.shape[2:], mode=mode) + x

    program = explorer.trace(model, dynamic(torch.rand(1, 2, 11, 13), 2, 3))
    program = program.compile(device, strict=True)
    for size in (1, 2), (20, 41), (100, 26):  # in f64, 20 * 1.15 is 23 and 100 * 1.15 is not 115
        x = torch.rand(1, 2, *size)
        assert_close(program(x), model(x))


def test_a_grid_may_point_anywhere(device):
    def model(x, grid):
        options = itertools.product(("bilinear", "nearest"), ("zeros", "border", "reflection"))
        return [F.grid_sample(x, grid, *each, n % 2 == 0) for n, each in enumerate(options)]

    places = torch.tensor([math.nan, math.inf, -math.inf, -2.3, -1, -0.5, 0, 0.3, 1, 1.1])
    grid = torch.cartesian_prod(places, places).view(2, 5, 10, 2)
    assert_like_eager(model, torch.rand(2, 3, 4, 6), grid, device=device)
