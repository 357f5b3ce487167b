"""IREE would write into its arguments, which shows only when they are used again."""

import itertools

import pytest
import torch
from oracle import assert_close

import explorer
from explorer import lazy

# What the compiler simplifies to the input itself.
DISGUISES = [
    lambda x: x,
    lambda x: x.flatten().view(4, 6),
    lambda x: x * 1,
    lambda x: x.t().contiguous().t(),
    lambda x: torch.zeros(4, 6).slice_scatter(x, 0),
]
WRITES = [
    lambda x, row, values: x.index_add(0, row, values),
    lambda x, row, values: x.slice_scatter(x[1:2] + values, 0, 1, 2),
    lambda x, row, values: x.select_scatter(values[0], 0, 1).index_put((row,), values),
]
ACCUMULATES = """
!matrix = tensor<?x?xf32>
func.func @accumulate(%a: !matrix, %b: !matrix) -> !matrix {
  %sum = linalg.matmul ins(%a, %a : !matrix, !matrix) outs(%b : !matrix) -> !matrix
  return %sum : !matrix
}
"""
MULTIPLIES = """
func.func @multiply(%a: tensor<?x?xf32>, %b: tensor<?x?xf32>) -> tensor<?x?xf32> {
  %product = arith.mulf %b, %a : tensor<?x?xf32>
  return %product : tensor<?x?xf32>
}
"""


def test_a_write_into_a_copy_of_a_weight_leaves_it_for_the_next_call(device):
    cases = [(*case, torch.randn(4, 6)) for case in itertools.product(DISGUISES, WRITES)]

    def model(row, values):
        return [write(disguise(weight), row, values) for disguise, write, weight in cases]

    calls = [(torch.tensor([row]), torch.randn(1, 6)) for row in (0, 2)]
    program = explorer.trace(model, *calls[0]).compile(device, strict=True)
    for call in calls:
        assert_close(program(*call), model(*call))


@pytest.mark.parametrize(("returned", "copies"), [(slice(1, 2), 1), (slice(2), 2)])
def test_a_run_of_writes_shares_one_copy_unless_it_is_read_in_between(returned, copies, device):
    def model(x, first, second):
        y = x.select_scatter(first, 0, 0)
        return (y, y.select_scatter(second, 0, 1))[returned]

    inputs = torch.randn(4, 6), torch.randn(6), torch.randn(6)
    program = explorer.trace(model, *inputs).compile(device, strict=True)
    assert_close(program(*inputs), model(*inputs))
    assert program.stages["torch"].to_string().count("aten.where") == copies


def test_a_lazy_tensor_outlives_a_write_into_its_clone(lazy_cpu):
    x = torch.ones(4).to("lazy") * 2
    lazy.mark_step()
    y = x.clone()
    y[1] = 7
    lazy.mark_step()
    assert (x.tolist(), y.tolist()) == ([2, 2, 2, 2], [2, 7, 2, 2])


@pytest.mark.parametrize(
    ("kernel", "meaning", "copies"),
    [(ACCUMULATES, lambda a, b: a @ a + b, 2), (MULTIPLIES, torch.mul, 0)],
    ids=["accumulates", "multiplies"],
)
def test_a_kernel_gets_copies_only_if_it_may_write_into_them(kernel, meaning, copies, device):
    a, weight = torch.randn(2, 4, 4)
    computation = explorer.trace(lambda a: torch.atan2(a, weight), a)
    program = computation.compile(device, strict=True, kernels={"aten.atan2": kernel})
    assert_close([program(a), program(a)], [meaning(a, weight)] * 2)
    assert program.stages["torch"].to_string().count("aten.where") == copies
