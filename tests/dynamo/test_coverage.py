"""Whatever aot_eager runs is compiled, or runs in eager with a warning."""

import warnings

import pytest
import torch
from conformance import modules
from oracle import assert_close
from torch._higher_order_ops import associative_scan, map, scan
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils.checkpoint import checkpoint

import explorer
from explorer import ExplorerError, FallbackWarning


@torch.library.custom_op("explorer_tests::accumulate", mutates_args=("total", "x"))
def accumulate(total: torch.Tensor, x: torch.Tensor) -> None:
    total.add_(1)
    x.mul_(total)


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x * 3

    @staticmethod
    def backward(context, gradient):
        return (gradient * context.saved_tensors[0]).clamp(-0.1, 0.1)


def cond(x):
    return torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x * x.shape[0], (x,))


def while_loop(x):
    start = x.detach().abs()
    return torch.while_loop(lambda y: y.sum() < 500, lambda y: (y * 2,), (start,))[0] * x


def while_loop_that_counts(x):
    start = 0, x.detach()
    return torch.while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, y.sin()), start)[1] * x


def cond_that_draws(x):
    noisy = torch.cond(x.sum() > 0, torch.rand_like, torch.zeros_like, (x.detach(),))
    return noisy * x


def checkpointed_dropout(x):
    y = checkpoint(lambda x: torch.dropout(x.sin(), 0.5, True) * x, x, use_reentrant=False)
    return y + torch.rand_like(y)


def reentrant_checkpoint(x):
    return checkpoint(lambda x: x.sin() * x, x, use_reentrant=True)


def mutating_op(x):
    y = x.detach().clone()
    accumulate(y[1:], z := y[:3] * 2)
    y[0] += z.sum(0)
    return y * x


def mutating_op_on_one_tensor(x):
    y = x.detach().clone()
    accumulate(y, y)
    return y * x


def flex(x):
    q = x.view(1, 1, 4, 4)
    bias, q = x.detach()[0], torch.cat([q.detach()] * 4, -1)
    mask = create_block_mask(lambda b, h, i, j: i >= j, 1, 1, 4, 4, "cpu")
    return flex_attention(q, q, q, lambda s, b, h, i, j: s + bias[j], mask)[0, 0, :, :4] * x


def nested_region(x):
    return region(region(x))


@torch.compiler.nested_compile_region
def region(x):
    return x.sin() * 2


def scanned(x):
    return scan(lambda total, row: (total + row, total * row), torch.zeros(4), x)[1]


def mapped(x):
    return map(torch.sin, x)


def prefix_sums(x):
    return associative_scan(torch.add, x, 0, combine_mode="generic")


def inverse(x):
    return torch.linalg.inv(x + 5 * torch.eye(4))


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


@pytest.mark.parametrize(
    ("function", "fallbacks"),
    [
        (cond, []),
        (while_loop, []),
        (checkpointed_dropout, []),
        (flex, []),
        (mutating_op, ["explorer_tests.accumulate"]),
        (mutating_op_on_one_tensor, ["a whole graph"]),
        (scanned, ["a whole graph"]),
        long(Clipped.apply, []),
        long(reentrant_checkpoint, []),
        long(nested_region, []),
        long(prefix_sums, []),
        long(inverse, ["aten.linalg_inv_ex", "aten._linalg_check_errors"]),
        long(mapped, ["a whole graph"]),
        long(while_loop_that_counts, ["a whole graph"]),
        long(cond_that_draws, ["a whole graph"]),
    ],
)
def test_results_gradients_and_draws_are_eagers(function, fallbacks):
    def run(forward):
        torch.manual_seed(1)
        found = []
        for sign in (1, -1):
            x = (torch.rand(4, 4) * sign).requires_grad_()
            (y := forward(x)).sum().backward()
            found += (y, x.grad)
        return found, torch.rand(1)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_close(run(torch.compile(function, backend="explorer")), run(function))
    assert list(explorer.dynamo.metrics().fallbacks) == fallbacks, [str(x.message) for x in caught]
    assert any(x.category is FallbackWarning for x in caught) == bool(fallbacks)


@torch.no_grad()
def test_strict_refuses_a_graph_that_would_go_to_eager():
    fast = torch.compile(scanned, backend="explorer", options={"strict": True})
    with pytest.raises(ExplorerError, match=r"(?s)op scan cannot.*Leave out strict"):
        fast(torch.ones(4, 4))


def test_a_call_that_eager_refuses_does_not_send_later_ones_to_eager():
    fast = torch.compile(lambda p: torch.multinomial(p * 2, 1), backend="explorer")
    with pytest.raises(RuntimeError, match="invalid multinomial"):
        fast(torch.zeros(3))
    assert fast(torch.tensor([0.0, 1, 0])) == 1 and not explorer.dynamo.metrics().fallbacks


@pytest.mark.parametrize("device", ["cpu", "vmvx", long("vulkan")])  # vmvx has no f64
def test_a_float_that_changes_stays_compiled(device):
    def step(x, rate):
        return x - x * rate, x / (1 - rate), x > rate

    fast = torch.compile(step, backend="explorer", options={"strict": True, "device": device})
    x = torch.rand(8, requires_grad=True)
    for rate in (1 - 0.4**n for n in range(1, 13)):
        ours, theirs = fast(x, rate), step(x, rate)
        assert_close(ours, theirs)
        assert_close(*(torch.autograd.grad(y[1].sum(), x) for y in (ours, theirs)))
    assert sum(bool(step.changes) for step in explorer.dynamo.history()) == 4


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.to("meta") * 2,
        lambda x: torch.ones(3, device="meta") + x.sum(),
        lambda x, y=torch.ones(3, device="meta"): y * 2,  # noqa: B008
    ],
    ids=["moved", "made", "given"],
)
def test_a_graph_with_a_tensor_of_another_device_goes_to_eager(function):
    with pytest.warns(FallbackWarning, match="a tensor on the device meta"):
        assert torch.compile(function, backend="explorer")(torch.ones(3)).is_meta


@pytest.mark.parametrize(
    "case", ["BatchNorm2d train 0", "GRUCell train 0", "ReplicationPad2d train 0"]
)
def test_a_slice_of_the_module_database_matches_eager(case):
    assert modules.check(f"cpu {case}") == ("compiled", "")
