import numpy
import pytest
import torch
from oracle import assert_close

import explorer
from explorer import GuardError


def branching(x, count):
    count += 1
    if x.sum() > 0:
        return x * 2
    return x - 1


def test_a_read_is_guarded_by_its_answer_and_fails_before_any_write(device):
    count = torch.zeros(())
    program = explorer.trace(branching, torch.ones(3), count).compile(device)
    assert len(program.plan.compiled) == 1
    assert program(torch.full((3,), 4.0), count).tolist() == [8, 8, 8]
    with pytest.raises(GuardError, match=r"(?s)read the value True.*if x.sum\(\) > 0"):
        program(-torch.ones(3), count)
    assert count == 1


@pytest.mark.parametrize(
    "read", [torch.Tensor.tolist, torch.Tensor.numpy, numpy.asarray, lambda x: [int(v) for v in x]]
)
def test_every_way_to_read_is_guarded(read):
    program = explorer.trace(lambda x: x * int(sum(read(x))), torch.tensor([1, 2])).compile()
    assert program(torch.tensor([1, 2])).tolist() == [3, 6]
    with pytest.raises(GuardError):
        program(torch.tensor([1, 3]))


def test_the_devices_rounding_does_not_fail_a_guard_on_a_float():
    x = torch.randn(3000)
    program = explorer.trace(lambda x: x / x.exp().sum().item(), x).compile()
    assert_close(program(x), x / x.exp().sum())
    with pytest.raises(GuardError):
        program(x + 1)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((torch.ones(4), [2]), r"x: expected f32\[3\], got f32\[4\]"),
        ((torch.ones(3).double(), [2]), r"x: expected f32\[3\], got f64\[3\]"),
        ((torch.ones(3), [3]), r"k\[0\]: expected 2, got 3"),
        ((torch.ones(3), [2.0]), r"k\[0\]: expected 2, got 2.0"),
        ((torch.ones(3), (2,)), "k: expected a list"),
        ((torch.ones(3),), "k: .* got nothing"),
        (("x", [2], 1), "(?s)x: .* got 'x'.*input2: was not passed"),
    ],
)
def test_another_call_is_refused_with_the_path_of_what_differs(args, message):
    program = explorer.trace(lambda x, k: x * k[0], torch.ones(3), [2]).compile()
    assert program(k=[2], x=torch.ones(3)).tolist() == [2, 2, 2]
    with pytest.raises(GuardError, match=message):
        program(*args)


def test_aliasing_of_inputs_is_guarded():
    def model(a, b):
        a.add_(1)
        return b * 2

    x, y = torch.zeros(2), torch.zeros(2)
    same, distinct = (explorer.trace(model, x, other).compile() for other in (x, y))
    with pytest.raises(GuardError, match="same tensor"):
        same(x, y)
    with pytest.raises(GuardError, match="overlap"):
        distinct(x, x)
    assert same(x, x).tolist() == [2, 2]


def test_scalars_arrays_and_bools_are_inputs(device):
    example = torch.ones(3), torch.tensor(1.0), torch.ones(3, dtype=torch.bool)
    program = explorer.trace(lambda x, k, mask: x * k * mask, *example).compile(device)
    array = numpy.arange(3, dtype="f4")[::-1]
    assert program(array, 2.5, numpy.array([True, False, True])).tolist() == [5, 0, 0]


def test_outputs_survive_later_calls_and_are_the_callers_own():
    state = torch.zeros(2)
    program = explorer.trace(lambda: state.add_(1)).compile()
    first, second = program(), program().mul_(100)
    assert (first.tolist(), second.tolist(), program().tolist()) == ([1, 1], [200, 200], [3, 3])
