"""A mistake is reported at its line, and leaves the process and its tensors whole."""

import math
import signal
import threading

import pytest
import torch
from language.examples import gather, line_of

import explorer
from explorer import language as kl
from explorer.language.duration import may_not_end


def prints(x, out):
    print(x[0])


def writes_an_input(x, out):
    x[0] = 1.0


def indexes_by_a_float(x, out):
    out[len(x) / 2] = 1.0


def catches(x, out):
    try:
        out[0] = 1.0
    finally:
        pass


def calls_pytorch(x, out):
    out[0] = torch.exp(x[0])


def misspells(x, out):
    out[0] = totl  # noqa: F821


def branches_on_a_tile(x, out):
    out[0] = 1.0 if kl.load(x, 0, 2) > 0 else 0.0


def recurses(x, out):
    recurses(x, out)


def makes_a_huge_list(x, out):
    out[0] = ([0.0] * 10**11)[0]


def takes_a_huge_tile(x, out):
    out[0] = kl.zeros(10**6, 10**6).sum()


def computes_a_huge_number(x, out):
    out[0] = 10**10**10 % 7


def diverges(x, out):
    kl.barrier() if kl.thread_id(0) else None


def takes_huge_memory(x, out):
    scratch = kl.local(10**12)
    scratch[0] = x[0]


def rebinds_its_result(x, out):
    out = kl.load(x, 0, 4)  # noqa: F841


def calls_atan(x, out):
    out[0] = math.atan(x[0])


def takes_too_few(x):
    pass


REFUSED = {
    prints: ("print(", "cannot print"),
    writes_an_input: ("x[0] =", "x is an input"),
    indexes_by_a_float: ("out[", "this is a float"),
    catches: ("try", "no exceptions"),
    calls_pytorch: ("out[", "Use kl.exp"),
    misspells: ("out[", "totl is not defined"),
    branches_on_a_tile: ("out[", "neither true nor false"),
    recurses: ("    recurses(", "recursion must end"),
    makes_a_huge_list: ("out[", "too large"),
    takes_a_huge_tile: ("out[", "4,096"),
    computes_a_huge_number: ("out[", "too large"),
    diverges: ("kl.barrier", "depends on the thread"),
    takes_huge_memory: ("def ", "bytes of"),
    rebinds_its_result: ("out =", "stores nothing"),
    calls_atan: ("out[", "math.atan takes only"),
    takes_too_few: ("def ", "needs 2 positional parameters"),
}


@pytest.mark.parametrize("function", REFUSED, ids=lambda x: x.__name__)
def test_a_refusal_has_the_line_and_the_reason(function):
    text, reason = REFUSED[function]
    with pytest.raises(explorer.KernelError, match=reason) as caught:
        explorer.kernel(reference=torch.clone, workgroup=2)(function)(torch.ones(4))
    assert caught.value.line == line_of(function, text)


def test_an_access_out_of_bounds_raises_and_touches_nothing(device):
    @explorer.kernel(reference=lambda x, at: x.clone())
    def scatter(x, at, out):
        out[at[0]] = x[at[1]] // at[2] + 1 // at[2]

    x = torch.arange(4)
    for at, message in (
        ([2**40, 0, 1], "of out"),
        ([0, -5, 1], "index -5 .* of x"),
        ([0, 0, 0], "zero"),
    ):
        with pytest.raises(explorer.ExplorerError, match=rf"{message}(?s:.*)out\[at\[0\]\] ="):
            scatter.on(device)(x, torch.tensor(at))
    assert scatter.on(device)(x, torch.tensor([0, 3, 1])).tolist() == [4, 0, 0, 0]
    assert x.tolist() == [0, 1, 2, 3]


@explorer.kernel(reference=torch.clone)
def count_down(x, out):
    left = x[0]
    while left != 0:
        left -= 2
        out[0] += 2


def test_an_endless_loop_can_be_interrupted():
    assert count_down(torch.tensor([6.0])).item() == 6
    threading.Timer(0.5, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        count_down(torch.tensor([5.0]))
    assert count_down(torch.tensor([8.0])).item() == 8
    assert gather(torch.arange(3.0), torch.tensor([2])).item() == 2


def test_only_a_kernel_that_may_not_end_needs_a_process_of_its_own():
    def is_isolated(grid, stop, x=torch.ones(4, dtype=torch.int64)):  # noqa: B008
        @explorer.kernel(reference=torch.clone, grid=grid)
        def loop(x, out):
            for i in range(stop(x)):
                out[0] += i

        (call,) = explorer.trace(loop, x).graph.ops
        return may_not_end(call.target.ir)

    assert is_isolated(10**13, len) and is_isolated(1, lambda x: 10**13)
    assert is_isolated(1, lambda x: x[0])
    assert not is_isolated(100, len)
    assert not is_isolated(len, len, explorer.dynamic(torch.ones(4), 0))


def test_a_grid_that_lacks_an_input_and_vmap_are_refused_by_name():
    short = explorer.kernel(reference=lambda x, at: x[at], grid=lambda x: 1)(gather.__wrapped__)
    with pytest.raises(explorer.KernelError, match=r"grid= must take all the inputs \(x, at\)"):
        short(torch.ones(2), torch.tensor([0]))
    with pytest.raises(explorer.KernelError, match="vmap cannot map gather"):
        torch.vmap(gather)(torch.ones(2, 3), torch.zeros(2, 1, dtype=torch.long))
