"""PyTorch's shape functions accept these calls, and eager does not."""

import re

import pytest
import torch
from oracle import assert_close
from torch.nn import functional as F

import explorer
from explorer.errors import GuardError

# Each takes a 4x4 matrix and two indices.
INVALID_CALLS = {
    "row out of range": lambda x, i: x.select_scatter(x[0], 0, 7),
    "row too long": lambda x, i: x.select_scatter(x.flatten(), 0, 1),
    "slice too short": lambda x, i: x.slice_scatter(x[:1], 0, 0, 2),
    "slice too long": lambda x, i: x.slice_scatter(x, 0, 1, 3),
    "diagonal": lambda x, i: x.diagonal_scatter(x[0, :2]),
    "index_add": lambda x, i: x.index_add(0, i, x[:2, :1]),
    "index_add in place": lambda x, i: x.clone().index_add_(0, i, x[:2, :1]),
    "index_reduce": lambda x, i: x.index_reduce(0, i, x, "amax"),
    "index_select": lambda x, i: x[0, 0].index_select(0, i[None, :1]),
    "put": lambda x, i: x.put(i, x[0, :1]),
    "bucketize": lambda x, i: torch.bucketize(x, x),
    "linear": lambda x, i: F.linear(x, x[:1], x[0]),
    "addmv": lambda x, i: torch.addmv(x[0], x[:1], x[0]),
    "dilation": lambda x, i: F.conv1d(x[None], x[None], dilation=0),
    "output padding": lambda x, i: F.conv_transpose1d(x[None], x[:, None], output_padding=2),
    "nll_loss": lambda x, i: F.nll_loss(x.view(1, 4, 2, 2), i.view(1, 1, 2)),
    "soft_margin_loss": lambda x, i: F.soft_margin_loss(x[0], x),
    "weights": lambda x, i: F.binary_cross_entropy(x[0], x[1], x),
    "weights of logits": lambda x, i: F.binary_cross_entropy_with_logits(x[0], x[1], x),
    "softmax gradient": lambda x, i: torch._softmax_backward_data(x[0], x, 0, x.dtype),
    "interpolate to nothing": lambda x, i: F.interpolate(x[None], size=0),
    "as_strided_scatter": lambda x, i: x.as_strided_scatter(x[0], (4, 4), (4, 1)),
    "negative stride": lambda x, i: x.as_strided((1, 4), (-1, 1)),
    "negative offset": lambda x, i: x.as_strided((2,), (1,), -1),
    "statistics": lambda x, i: F.batch_norm(x, x[:1], x[:1]),
    "mvlgamma": lambda x, i: x.mvlgamma(0),
    "overflow after a number that fits": lambda x, i: [x.half().clamp(n) for n in (1.0, 1e9)],
    "shifted write": lambda x, i: x[1:].add_(x[:-1]),
    "transposed copy": lambda x, i: x.copy_(x.T),
    "gather into its source": lambda x, i: torch.gather(x, 0, x.long(), out=x),
    "dtype of out": lambda x, i: torch.mm(x, x, out=x.double()),
    "draw from integers": lambda x, i: i.bernoulli(),
    "pooling of integers": lambda x, i: F.max_pool1d(x.long(), 2),
}
# Each takes a function that makes a tensor of a shape and a dtype, and a size.
WRONG_DTYPES = {
    "half into linear": lambda new, n: F.linear(new(n, n, dtype=torch.half), new(n, n), new(n)),
    "long into linear": lambda new, n: F.linear(new(n, n, dtype=torch.long), new(n, n)),
    "double into linear": lambda new, n: F.linear(new(2, n, n, dtype=torch.double), new(n, n)),
    "convolution": lambda new, n: F.conv2d(new(1, 8, n, n, dtype=torch.half), new(8, 8, 3, 3)),
    "convolution in groups": lambda new, n: F.conv2d(
        new(1, 96, n, n, dtype=torch.half), new(96, 3, 3, 3), groups=32
    ),
    "layer norm": lambda new, n: F.layer_norm(new(n, n, dtype=torch.double), [n], new(n)),
    "group norm": lambda new, n: F.group_norm(new(2, 96, n, dtype=torch.long), 32),
    "softmax": lambda new, n: new(n, n, dtype=torch.long).softmax(0),
    "product of bools": lambda new, n: torch.mm(*[new(n, n, dtype=torch.bool)] * 2),
    "sum of uint16": lambda new, n: new(n, n, dtype=torch.uint16) + 1,
    "scatter": lambda new, n: new(n, n).scatter(0, new(n, n).long(), new(n, n).half()),
}


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize("name", INVALID_CALLS)
def test_a_invalid_call_gets_the_error_of_eager(name, lazy_cpu):
    assert_refused_like_eager(INVALID_CALLS[name], torch.rand(4, 4), torch.tensor([0, 1]))


@pytest.mark.parametrize("size", [3, 300])
@pytest.mark.parametrize("name", WRONG_DTYPES)
def test_a_wrong_dtype_gets_the_error_of_eager_at_any_size(name, size, lazy_cpu):
    assert_refused_like_eager(lambda x: WRONG_DTYPES[name](x.new_zeros, size), torch.zeros(1))


def test_a_wrong_dtype_is_refused_with_a_free_size_and_with_no_values():
    with pytest.raises(RuntimeError, match="same dtype"):
        explorer.trace(torch.nn.Linear(4, 2), explorer.dynamic(torch.ones(3, 4).double(), 0))
    layer = torch.nn.Linear(2**14, 2**14, device="meta")
    with pytest.raises(RuntimeError, match="same dtype"):
        explorer.trace(layer, torch.ones(2, 2**14, device="meta").half())


def test_a_fill_value_that_overflows_is_refused_by_the_run():
    def model(x, value):
        return x.masked_fill(x > 0, value)

    x = torch.arange(3, dtype=torch.uint8)
    program = explorer.trace(model, x, torch.tensor(1.0)).compile("cpu", strict=True)
    assert_close(program(x, torch.tensor(255.0)), model(x, torch.tensor(255.0)))
    for call in (model, program):
        with pytest.raises(RuntimeError, match="without overflow"):
            call(x, torch.tensor(-3.0))


def test_made_up_zeros_do_not_send_a_large_integer_division_to_the_host():
    x = torch.ones(5, 6, 7, 8, 9, 10, dtype=torch.int64)
    assert not explorer.trace(torch.floor_divide, x, x + 1).compile("cpu").fallbacks


def test_asking_eager_draws_no_random_numbers():
    p, own = torch.rand(7), torch.Generator().manual_seed(1)
    program = explorer.trace(lambda p: (p.bernoulli(), p.bernoulli(generator=own)), p).compile()
    torch.manual_seed(2)
    actual = program(p)
    torch.manual_seed(2)
    assert_close(actual, (p.bernoulli(), p.bernoulli(generator=own.manual_seed(1))))


def assert_refused_like_eager(model, *inputs):
    with pytest.raises((RuntimeError, IndexError)) as eagers:
        model(*inputs)
    message = re.escape(str(eagers.value))
    with pytest.raises(eagers.type, match=message):
        explorer.trace(model, *inputs)
    with pytest.raises(eagers.type, match=message):
        model(*(x.to("lazy") for x in inputs))


def test_free_sizes_that_stop_fitting_are_refused():
    def model(x, row):
        return x.select_scatter(row, 0, 3)

    free = explorer.dynamic(torch.rand(5, 4), 0, 1), explorer.dynamic(torch.rand(4), 0)
    program = explorer.trace(model, *free).compile("cpu", strict=True)
    inputs = torch.rand(6, 7), torch.rand(7)
    assert_close(program(*inputs), model(*inputs))
    for x, row in [(torch.rand(6, 7), torch.rand(9)), (torch.rand(2, 7), torch.rand(7))]:
        with pytest.raises(GuardError):
            program(x, row)


@pytest.mark.filterwarnings("ignore::explorer.errors.FallbackWarning")
@pytest.mark.parametrize(
    "model",
    [torch.unique, lambda x: x.masked_select(x > 1) * 2, lambda x: x.clone().resize_(2, 2)],
    ids=["unique", "masked_select", "resize_"],
)
def test_a_free_size_meets_a_size_that_is_not_inferred(model):
    example, x = torch.arange(10.0).view(5, 2) % 4, torch.arange(14.0).view(7, 2) % 5
    assert_close(explorer.trace(model, explorer.dynamic(example, 0)).compile("cpu")(x), model(x))
