"""What eager refuses, a program refuses too: it gives no garbage, and the kernel lives."""

import pytest
import torch
from oracle import assert_close
from torch.nn import functional as F

import explorer

aten = torch.ops.aten

# Each takes a 3x2 table and two indices into its rows.
INDEXING = {
    "embedding": lambda x, i: F.embedding(i, x),
    "embedding_bag": lambda x, i: F.embedding_bag(i[None], x),
    "index": lambda x, i: x[i],
    "index_twice": lambda x, i: x[i, torch.arange(2)],
    "index_select": lambda x, i: x.index_select(0, i),
    "gather": lambda x, i: x.gather(0, i[:, None]),
    "take": lambda x, i: x[:, 0].take(i),
    "put": lambda x, i: x[:, 0].put(i, x[0]),
    "index_put": lambda x, i: x.index_put((i,), x[0]),
    "index_put_adding": lambda x, i: x.index_put((i,), x[0], accumulate=True),
    "index_add": lambda x, i: x.index_add(0, i, x[:2]),
    "index_copy": lambda x, i: x.index_copy(0, i, x[:2]),
    "index_fill": lambda x, i: x.index_fill(0, i, 7.0),
    "index_reduce": lambda x, i: x.index_reduce(0, i, x[:2], "amax"),
    "scatter": lambda x, i: x.scatter(0, i[:, None], 1.0),
    "scatter_add": lambda x, i: x.scatter_add(0, i[:, None], x),
    "scatter_reduce": lambda x, i: x.scatter_reduce(0, i[:, None], x, "prod"),
    "one_hot": lambda x, i: F.one_hot(i, 3),
    "cross_entropy": lambda x, i: F.cross_entropy(x.T, i),
    "cross_entropy_2d": lambda x, i: F.cross_entropy(x[None, :, None], i[None, None]),
    "multi_margin_loss": lambda x, i: F.multi_margin_loss(x.T, i),
    "max_unpool": lambda x, i: aten.max_unpool2d(x[None, :1], i[None, None], [1, 3]),
}


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.long_cases("vulkan")
def test_an_index_is_refused_exactly_where_eager_refuses_it(device):
    def model(x, indices):
        return {name: function(x, indices[name]) for name, function in INDEXING.items()}

    x, good = torch.randn(3, 2), {name: torch.tensor([2, 0]) for name in INDEXING}
    program = explorer.trace(model, x, good).compile(device, strict=True)
    missed = []
    for name in INDEXING:
        for index in (3, -1, -4, 2**32, -(2**40)):
            indices = good | {name: torch.tensor([0, index])}
            try:
                expected = model(x, indices)
            except (IndexError, RuntimeError) as eagers:
                try:
                    program(x, indices)
                    missed.append((name, index))
                except explorer.ExplorerError as ours:
                    assert isinstance(ours, type(eagers)) and f'"{name}": lambda' in str(ours)
            else:
                assert index == -1
                assert_close(program(x, indices), expected)
    assert missed == []
    assert_close(program(x, good), model(x, good))


DIVISIONS = [
    torch.floor_divide,
    torch.remainder,
    torch.fmod,
    lambda a, b: a.div(b, rounding_mode="trunc"),
    lambda a, b: a.to(torch.uint8) // b.to(torch.uint8),
]


def test_integer_division_by_zero_raises(device):
    def model(a, divisors):
        return [divide(a, b) for divide, b in zip(DIVISIONS, divisors, strict=True)]

    a, good = torch.tensor([-7, 7]), [torch.tensor([2, -3]) for _ in DIVISIONS]
    program = explorer.trace(model, a, good).compile(device, strict=True)
    for place in range(len(DIVISIONS)):
        with pytest.raises(RuntimeError, match="ZeroDivisionError"):
            program(a, [*good[:place], torch.tensor([1, 0]), *good[place + 1 :]])
    assert_close(program(a, good), model(a, good))
    lowest = torch.full((2,), torch.iinfo(torch.int64).min)
    results = program(lowest, [torch.tensor([-1, -1]) for _ in DIVISIONS])
    assert results[1].tolist() == [0, 0]  # the hardware would trap


def test_a_backward_pass_with_a_bad_index_writes_nowhere(device):
    def gradient(table, ids):
        table = table.detach().requires_grad_()
        return torch.autograd.grad(F.embedding(ids, table).sum(), table)

    table, good = torch.randn(3, 2), torch.tensor([2, 0])
    program = explorer.trace(gradient, table, good).compile(device, strict=True)
    for bad in (-7, 9, 2**28):
        with pytest.raises(IndexError, match="out of range"):
            program(table, torch.tensor([0, bad]))
    assert_close(program(table, good), gradient(table, good))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_one_hot_checks_its_classes_on_the_lazy_device(mode, lazy_cpu):
    with mode():
        assert F.one_hot(torch.tensor([1, 0]).to("lazy"), 2).tolist() == [[0, 1], [1, 0]]
        explorer.lazy.mark_step()
        F.one_hot(torch.tensor([2, 0]).to("lazy"), num_classes=2)
        with pytest.raises(RuntimeError, match="out of range"):
            explorer.lazy.mark_step()
