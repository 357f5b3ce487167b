"""Long sums do not drift, and scans and searches take their elements in eager's order."""

import math

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_close, assert_like_eager

import explorer
from explorer import dynamic

aten = torch.ops.aten


def assert_exact_enough(program, model, *args):
    """Against f64, since eager's own products drift further than ours."""
    expected = model(*(x.double() for x in args))
    assert_close(program(*args), expected, check_dtype=False, rtol=1e-4, atol=0)


def test_sums_over_a_dynamic_size(device):
    def model(x):
        return x.sum(), x.var(1), x.softmax(1), x.norm(dim=1), x.cumsum(1), x @ x.T

    program = explorer.trace(model, dynamic(torch.rand(2, 5), 1)).compile(device, strict=True)
    for length in (2, 700_001):
        x = torch.full((2, length), 0.1)
        x[:, 0] = 0.7
        assert_exact_enough(program, model, x)


@pytest.mark.long_cases("vulkan")
def test_deep_products_and_convolutions(device):
    def model(a, image):
        return a @ a.T, F.conv2d(image, image[:, :, 1:])

    args = torch.full((2, 400_003), 0.1), torch.full((1, 50_001, 3, 3), 0.3)
    program = explorer.trace(model, *args).compile(device, strict=True)
    assert_exact_enough(program, model, *args)


@pytest.mark.parametrize("dims", [(), (1,)], ids=["fixed", "dynamic"])
@pytest.mark.long_cases("vulkan")
def test_scans_overflow_only_where_eager_does(dims, device):
    def model(x):
        return x.cumprod(1), x.double().cumprod(1), x.cumsum(1), x.cummax(1)

    rows = [0, 1e30], [1e30, 0], [-3e38, 3e38], [math.inf, 0], [1, math.nan], [1e-30, 1e30]
    x = torch.tensor([[first] + [rest] * 15 for first, rest in rows])
    program = explorer.trace(model, dynamic(x, *dims) if dims else x).compile(device, strict=True)
    assert_close(program(x), model(x))


def test_upstream_mlir_scans_and_searches_too():
    def model(x):
        return x.cumsum(1), x.cumprod(0), x.cummin(1), torch.searchsorted(x, x)

    assert_like_eager(model, torch.randn(3, 7), device="mlir-jit")


@pytest.mark.long_cases("vulkan")
def test_a_short_product_keeps_its_order(device):
    x = torch.tensor([[0, 1e30, 1e30, 1e30], [1e30, 1e30, 0, 2], [1e30, 1e30, 1e-30, 1e-30]])
    assert_like_eager(lambda x: x.prod(1), x, device=device)


@pytest.mark.long_cases("vulkan")
def test_a_search_is_misled_by_nan_and_disorder_as_eagers_is(device):
    def model(rows, x):
        return (
            torch.searchsorted(rows, x),
            torch.searchsorted(rows, x, right=True, sorter=rows.argsort(dim=1, stable=True)),
            torch.bucketize(x, rows[0], right=True, out_int32=True),
            torch.searchsorted(rows[0].nan_to_num(9).long(), 2.5),
        )

    rows = torch.tensor([[1, 2, 3, math.nan, math.nan], [5, 1, -math.inf, 3, 3]])
    x = torch.tensor([[2.5, math.nan, math.inf, 3], [3, 0, -math.inf, 9]])
    assert_like_eager(model, rows, x, device=device)


@pytest.mark.long_cases("vulkan")
def test_gradients_go_wherever_their_indices_point(device):
    def model(gradient, x, places):
        window = [2, 2], [2, 2], [0, 0], [1, 1], False
        _, of_another_window = F.max_pool2d(x, 3, 1, return_indices=True)
        return (
            aten.max_pool2d_with_indices_backward(gradient, x, *window, places),
            aten.max_pool2d_with_indices_backward(gradient, x, *window, of_another_window),
            aten.embedding_dense_backward(gradient.view(4, 1), places.view(4), 9, 3, False),
            aten.embedding_dense_backward(gradient.view(4, 1), places.view(4).abs(), 16, 1, True),
        )

    places = torch.tensor([15, -1, 0, 0]).view(1, 1, 2, 2)
    assert_like_eager(model, torch.rand(1, 1, 2, 2), torch.rand(1, 1, 4, 4), places, device=device)
