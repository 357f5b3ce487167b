"""Values on which the compiler, left to itself, differs from eager."""

import math

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_like_eager

import explorer

SIZES = [1e-30, 1e-6, 1e-3, 0.1, 0.5, 0.999, 1, 2.5, 3, 7, 20, 87, 12345.678, 1e6, 1e10, math.inf]
EDGES = torch.tensor([0.0, -0.0, math.nan, *SIZES, *(-size for size in SIZES)])
UNARY = """exp expm1 exp2 log log2 log10 log1p sin cos asin acos atan sinh cosh tanh asinh acosh
    atanh erf erfc sigmoid sqrt rsqrt round floor ceil trunc relu sign reciprocal isnan isinf
    signbit lgamma"""
BINARY = "atan2 pow maximum minimum fmax div eq ne lt le gt ge hypot copysign"


def pairs(values):
    return [grid.flatten() for grid in torch.meshgrid(values, values, indexing="ij")]


def each(names):
    return lambda *xs: {name: getattr(torch, name)(*xs) for name in names.split()}


def test_functions_of_extreme_values(device):
    assert_like_eager(each(UNARY), EDGES, device=device, rtol=2e-5, atol=3e-7)


def test_functions_of_two_extreme_values(device):
    assert_like_eager(each(BINARY), *pairs(EDGES), device=device, rtol=2e-5, atol=1e-30)


def test_small_values_keep_their_digits(device):
    names = "expm1 log1p sin tan sinh tanh asinh atanh"
    assert_like_eager(
        each(names), torch.tensor([1e-20, -1e-9, 1e-5, -1e-3]), device=device, rtol=1e-5, atol=0
    )


def test_float64_functions_have_float64_precision(device):
    names = "exp expm1 log log1p tanh sigmoid sqrt"
    assert_like_eager(each(names), EDGES.double(), device=device, rtol=1e-13, atol=0)


def test_remainders_and_whole_powers_are_exact(device):
    def model(a, b, n):
        return a.fmod(b), a % b, a // b, (2.0**n).long(), (2.0**n).log2()

    a, b = pairs(torch.tensor([0.0, 0.1, -0.1, 2.5, -7, 100, math.inf]))
    assert_like_eager(model, a, b, torch.arange(30.0), device=device, rtol=0, atol=0)


def test_nan_wins_reductions_and_sorts_last(device):
    def model(x):
        return x.amax(1), x.min(1), x.argmax(1), x.sort(1), F.max_pool1d(x, 2, return_indices=True)

    x = torch.tensor([[1, math.nan, 3, 3], [2, 2, -math.inf, 0], [-math.inf] * 4])
    assert_like_eager(model, x, device=device)


def test_a_sum_of_a_constant_counts_every_element(device):
    def model(x):
        same = x.long() == x.long()
        return (
            same.sum(1),
            (torch.ones_like(x) * 2).sum(1),
            (same * 1.5).prod(0),
            x.long().median(1),
        )

    assert_like_eager(model, torch.randn(6, 5) * 99, device=device)


def test_a_long_sum_does_not_drift():
    assert_like_eager(
        lambda x: x.expand(3, 7_000_001).sum(), torch.full((1,), 0.1), rtol=2e-5, atol=0
    )


def test_attention_gives_zeros_for_a_row_that_is_wholly_masked(device):
    mask = torch.tensor([[True, False, True], [False] * 3, [True] * 3])
    model = lambda x: F.scaled_dot_product_attention(x, x, x, mask)  # noqa: E731
    assert_like_eager(model, torch.randn(1, 2, 3, 4), device=device)


@pytest.mark.parametrize(
    "dtype", [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64], ids=str
)
@pytest.mark.long_cases("int16|vulkan", but="vulkan-torch.uint8")
def test_integers_keep_their_width_and_sign(dtype, device):
    def model(a, b):
        odd = b | 1
        wrapped = torch.stack([a + b, a * b, -a, ~a, a // odd, a % odd, a >> (b & 3), a.maximum(b)])
        return wrapped, a < b, a.float(), a.amax(), (a & 255).sum()

    limits = torch.iinfo(dtype)
    values = torch.tensor([limits.min + 1, limits.max, 0, 1, 100, limits.max // 2 + 2], dtype=dtype)
    assert_like_eager(model, *pairs(values), device=device)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision_rounds_where_eager_rounds(dtype, device):
    def model(x):
        return (x + 2048) - 2048, x == 0.1, x.sum(), x.softmax(1), x @ x.T, (x * 1e3).long()

    x = torch.cat([torch.randn(3, 63), torch.full((3, 1), 0.1)], 1).to(dtype)
    assert_like_eager(model, x, device=device)


def test_bools_add_up_and_promote(device):
    def model(a, b):
        return a + b, a * b, a ^ b, a.sum(), a * 2.5, a.cumsum(0), a > b, a.max(), (a * 0.5).bool()

    assert_like_eager(model, *pairs(torch.tensor([True, False])), device=device)


def test_max_pooling_chooses_as_eager_does_among_ties_and_nans(device):
    def model(x):
        x = x.detach().requires_grad_()
        pooled = [
            torch.nn.functional.max_pool2d(x, *options, return_indices=True)
            for options in [(2,), (3, 2, 1), ((2, 3), (2, 3), 0, 1, True), (2, 1, 1, 2)]
        ]
        gradients = [torch.autograd.grad(y, x, torch.ones_like(y)) for y, _ in pooled]
        return [(y.detach(), places) for y, places in pooled], gradients

    choices = torch.tensor([-math.inf] * 6 + [0.0, 1.0, 1.0, math.nan])
    assert_like_eager(model, choices[torch.randint(10, (2, 2, 7, 8))], device=device)


def test_a_constant_does_not_cancel_a_nan_or_an_infinity(device):
    def model(x):
        return x * 0, torch.zeros_like(x) * x, x.add(x, alpha=0), x - x, x / x, x * 0.0 + 1

    assert_like_eager(model, torch.tensor([math.nan, math.inf, 0.0, -2.0]), device=device)


def test_a_reduction_that_is_broadcast_again_is_right(device):
    def model(a, b, c):
        return F.normalize(a), b.softmax(0), c / (c * c).sum(0), c * (c[:, 0] @ c)

    assert_like_eager(model, *map(torch.rand, [(2, 3, 20), (3, 100), (2, 100)]), device=device)


def test_a_write_may_take_its_values_from_its_own_destination(device):
    def shifted(x, dim):
        x.narrow(dim, 1, 3).copy_(x.narrow(dim, 0, 3).clone())
        return x

    def model(x, i):
        y, order = x * 2, torch.arange(5).roll(1)
        scattered = y.scatter_add(0, i, y), (x * 3).index_copy(0, order, x * 3)
        kinds = x * 5, x > 0.5, (x * 99).to(torch.uint8), x.bfloat16()
        return y, scattered, [shifted(z, dim % 2) for dim, z in enumerate(kinds)], shifted(x, 0)

    assert_like_eager(model, torch.rand(5, 4), torch.randint(5, (5, 4)), device=device)


def test_narrow_sorts_and_two_scatters_into_equal_constants(device):
    def model(narrow, x, i, j):
        places = [each.sort(dim=1, descending=True, stable=True)[1] for each in narrow]
        zeros = torch.zeros_like(x)
        return (
            places,
            zeros.scatter(0, i, 1.0, reduce="add"),
            zeros.scatter(1, j, 1.0, reduce="add"),
        )

    bits, indices = torch.rand(5, 5, 5) > 0.5, (torch.randint(5, (5, 5)), torch.randint(5, (9, 2)))
    assert_like_eager(model, (bits, bits.half()), torch.ones(9, 5), *indices, device=device)


def test_writes_and_sums_that_need_a_workaround_compile_for_every_dtype(device):
    def model(*tensors):
        for x in tensors:
            x[1:] = x[:-1].clone()
        blanks = [x.new_zeros(3, 5).select_scatter(x, 0, 1) for x in tensors]
        return blanks, [torch.ones_like(x).sum(dtype=x.dtype) for x in tensors]

    names = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64"
    tensors = [torch.arange(5).to(getattr(torch, name)) for name in names.split()]
    assert_like_eager(model, *tensors, device=device)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.bfloat16, torch.float32])
@pytest.mark.long_cases("vulkan-dtype[123]")
def test_products_and_pools_of_widened_tensors(device, dtype):
    def model(x, y, z, image):
        wide = torch.float64 if dtype == torch.float32 else torch.float32
        a, b = y[:4, 1:5], y[4:, 3:7]
        return (
            F.max_pool2d(x.to(wide) + 1, 2, 1, return_indices=True),
            a.to(wide) @ b.to(wide),
            torch.where(a.bool(), 2.0, 3.0) @ torch.where(b.bool(), 1.0, 0.0),
            F.conv2d(image.to(wide), z.to(wide)),
        )

    shapes = (1, 9, 5, 8), (8, 8), (1, 9, 5, 8)
    tensors = [torch.randint(4, shape).to(dtype) for shape in shapes]
    assert_like_eager(model, *tensors, torch.randint(3, (1, 9, 6, 12)).float(), device=device)


def test_a_reduction_that_is_read_along_two_axes(device):
    def model(x, y, z):
        sums, peaks, means = x.sum(1), y.amax(1, keepdim=True).relu(), z.mean(1)
        return sums[:, None] - sums, peaks @ peaks.T, (z * means[:, None]).amax(1) + means[:, None]

    assert_like_eager(model, torch.rand(4, 6), torch.rand(5, 3), torch.rand(7, 7), device=device)


def test_equal_constants_written_backwards_side_by_side(device):
    def model(x):
        y = x + 1
        y[3], y[2] = 2.0, 2.0
        return y @ x

    assert_like_eager(model, torch.rand(4, 4), device=device)


def test_a_kernel_whose_threads_pass_values_to_each_other(device):
    """A cast that has two uses is repeated in each kernel, as an op of its own."""
    x = torch.randint(5, (257, 7, 9, 9), dtype=torch.uint8)
    assert_like_eager(lambda x: x.float().var((1, 2)), x, device=device)


def test_a_convolution_whose_workgroup_has_an_idle_axis(device):
    def model(x, weight):
        return F.conv1d(x, weight, dilation=2), F.conv1d(x, -weight, dilation=2).long() & 7

    x, weight = torch.randint(5, (13, 1, 41)).float(), torch.randint(5, (3, 1, 5)).float()
    assert_like_eager(model, x, weight, device=device)


@pytest.mark.parametrize("size", [9, 33])
def test_the_columns_of_a_converted_square_wait_for_all_its_rows(device, size):
    """On Vulkan, each thread converts a row and then reduces a column."""

    def columns(x, y):
        return x.argmin(0).clamp(-9, 99), x.sum(0), y.float().amax(0), y.long().sum(1).argmax(0)

    x, y = torch.randint(200, (size, size), dtype=torch.uint8), torch.randn(size, size, size).half()
    program = assert_like_eager(columns, x, y, device=device)
    for _ in range(3):  # a race can read what an earlier run has left
        x, y = x.flip(0) + 1, y.flip(0) * 2
        torch.testing.assert_close(program(x, y), columns(x, y))


def test_a_strided_slice_of_a_widened_or_counted_tensor(device):
    def slices(small, half):
        counted = (torch.arange(11) * 3)[1::3] + small[:4]
        return (small.long() + 1)[::2].abs(), (half.float() * 2)[:, 1::2].sin(), counted

    small, half = torch.arange(1, 12, dtype=torch.int32), torch.randn(3, 10).half()
    assert_like_eager(slices, small, half, device=device)


def test_special_values_survive_constants_and_cancelling_terms(device):
    def model(x):
        y = x.flip(0)
        divided = x / 0, x / -0.0, x // 0.0, x / torch.arange(8), x.double() / 0, x.half() / 0
        cancelled = x.exp() - x.exp(), (x + y) - y, x * y / y, x.sqrt().square(), (x + 1e9) - 1e9
        zeros = 1 / (x * -0.0), 1 / (x + 0.0), 1 / (0 - x), x * 0 + 1, 1 / (x // -7), 1 / x.fmod(-2)
        return *divided, *cancelled, *zeros, x.acos()

    x = torch.tensor([1, -2, 0, -0.0, math.inf, math.nan, 100, -math.inf])
    assert_like_eager(model, x, device=device)


def test_equal_values_have_no_spread_and_normalize_to_zero(device):
    def model(x):
        norms = F.layer_norm(x, [99], eps=1e-12), F.layer_norm(x[:, :77], [77], eps=1e-12)
        return *norms, *torch.var_mean(x, 1), x.std(1)

    rows = torch.tensor([[0.1], [3.3], [7.7], [-12345.678], [1e30]]).repeat(1, 99)
    *norms, variance, mean, spread = explorer.trace(model, rows).compile(device)(rows)
    assert not any(y.any() for y in (*norms, variance, spread)) and mean.equal(rows[:, 0])


def test_a_fused_sum_that_uses_fewer_axes_of_threads_than_its_consumer(device):
    def model(x, y):
        return x - 0.1 * torch.lerp(x, y, 0.25).sum(1, keepdim=True)

    assert_like_eager(model, torch.randn(64, 3, 100, 3), torch.randn(64, 3, 100, 1), device=device)
