"""Our tiled kernel, on sizes that leave a remainder in every direction."""

import dataclasses
import math
import random

import pytest
import torch
from oracle import assert_like_eager
from torch.nn import functional

import explorer
from explorer.lowering.rules import tuned
from explorer.runtime.devices import open_device
from explorer.target import Registers

CLOSE = {"rtol": 1e-4, "atol": 1e-4}


@pytest.fixture
def every_size_is_large(monkeypatch):
    for name in ("LARGE_CONVOLUTION", "LARGE_PRODUCT", "LARGE_BATCH_OF_PRODUCTS"):
        monkeypatch.setattr(tuned, name, 0)


def cpu_with(registers):
    """LLVM splits or joins vectors to suit this processor, so any tile can be tried on it."""
    cpu = open_device("cpu")
    return dataclasses.replace(cpu, target=dataclasses.replace(cpu.target, registers=registers))


def tiled(program):
    return sum(op.name == "explorer.tiled_product" for op in program.plan.compiled[0].graph.ops)


def random_convolution(draw):
    def pair(low, high):
        return draw.randint(low, high), draw.randint(low, high)

    groups, channels, filters = draw.choice([1, 1, 2, 3]), draw.randint(1, 5), draw.randint(1, 15)
    x = torch.randn(draw.randint(1, 3), groups * channels, *pair(17, 24))
    weight = torch.randn(groups * filters, channels, *pair(1, 4))
    return x, weight, None, pair(1, 3), pair(0, 2), pair(1, 2), groups


@pytest.mark.parametrize("registers", [Registers(16, 8), Registers(32, 16), Registers(32, 4)])
@pytest.mark.usefixtures("every_size_is_large")
def test_convolutions_and_products_match_eager(registers):
    draw = random.Random(registers.lanes)
    convolutions = [random_convolution(draw) for _ in range(5)]
    shapes = [((37, 5), (5, 19)), ((9, 11), (11, 70)), ((3, 21, 7), (3, 7, 33))]
    products = [(torch.randn(a), torch.randn(b)) for a, b in shapes]

    def model(convolutions, products):
        return [functional.conv2d(*each) for each in convolutions], [a @ b for a, b in products]

    device = cpu_with(registers)
    assert tiled(assert_like_eager(model, convolutions, products, device=device, **CLOSE)) == 8


@pytest.mark.usefixtures("every_size_is_large")
def test_an_infinity_reaches_only_the_places_that_it_does_in_eager():
    x, weight = torch.randn(1, 2, 9, 9), torch.rand(7, 2, 3, 3) + 1
    x[0, 0, 3, 8], x[0, 1, 7, 0] = math.inf, math.nan
    device = cpu_with(Registers(16, 8))
    assert tiled(assert_like_eager(functional.conv2d, x, weight, device=device, **CLOSE)) == 1


@pytest.mark.usefixtures("every_size_is_large")
def test_gradients_match_eager():
    def gradients(x, weight):
        x, weight = x.detach().requires_grad_(), weight.detach().requires_grad_()
        y = functional.conv2d(x, weight, None, (2, 1), (1, 2), (1, 2))
        return torch.autograd.grad(functional.max_pool2d(y, 2).square().sum(), (x, weight))

    x, weight = torch.randn(2, 3, 13, 11), torch.randn(9, 3, 3, 2) / 4
    device = cpu_with(Registers(16, 8))
    assert tiled(assert_like_eager(gradients, x, weight, device=device, **CLOSE)) == 3


def test_only_large_ops_on_the_fast_level_leave_linalg():
    def compiled(size, **options):
        square = torch.ones(size, size)
        return explorer.trace(torch.mm, square, square).compile(device, **options)

    device = cpu_with(Registers(16, 8))
    assert tiled(compiled(256)) == 1
    assert tiled(compiled(256, optimize=False)) == tiled(compiled(16)) == 0
