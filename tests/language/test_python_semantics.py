"""A function means in a kernel what it means in Python, which is run on the same numbers."""

import itertools
import math
from typing import NamedTuple

import pytest
import torch

import explorer
from explorer import language as kl


def collatz_steps(a, b):
    n, steps = abs(a) + 1, 0
    while n != 1:
        n = n // 2 if n % 2 == 0 else 3 * n + 1
        steps += 1
    return steps


def first_divisor(a, b):
    for d in range(2, abs(a)):
        if a % d == 0:
            return d
    return -1


def with_break_continue_and_else(a, b):
    total = 0
    for i in range(a, b, 2):
        if i % 3 == 0:
            continue
        for j in range(5):
            if i + j > 9:
                break
            total += j
        else:
            total += 100
        if total > 330:
            break
    else:
        total = -total
    return total


def with_while_else(a, b):
    while a < b:
        a += 3
        if a == 5:
            break
    else:
        return -a
    return a


def with_any_step(a, b):
    total = 0
    for i in range(a, -a, b if b else 1):
        total = total * 2 % 1000 + i
    for i in reversed(range(a, b, 3)):
        total = total * 2 % 1000 + i
    return total


def with_lists(a, b):
    counts = [0] * 3
    alias, squares = counts, []
    for i in range(abs(a)):
        for r in range(3):
            if i % 3 == r:
                alias[r] += i
    for r in range(3):
        squares.append(counts[r] ** 2)
    return sum(x * n for n, x in enumerate(squares, 1))


def with_swaps(a, b):
    a, b = abs(a), abs(b)
    while b:
        a, b = b, a % b
    return a


def with_a_break_in_an_unrolled_loop(a, b):
    found = 0
    for stride in (8, 4, 2, 1):
        if a < stride:
            continue
        if b == stride:
            break
        found += stride
    return found


class Pair(NamedTuple):
    low: int
    high: int

    @property
    def width(self):
        return self.high - self.low if self.high > self.low else 0


def with_closures_and_records(a, b):
    def shifted(x, by=b):
        if x > 0:
            return Pair(x, x + by)
        return Pair(by, a)

    return shifted(a).width + shifted(-a, by=3).width


def with_a_counter_that_indexes_a_tuple(a, b):
    n, total = 0, 0
    while n < 3:
        total += (a, b, 7)[n]
        n += 1
    return total


ON_INTS = [
    *(collatz_steps, first_divisor, with_break_continue_and_else, with_while_else, with_any_step),
    *(with_lists, with_swaps, with_a_break_in_an_unrolled_loop, with_closures_and_records),
    with_a_counter_that_indexes_a_tuple,
    lambda a, b: a // b if b != 0 else 99,
    lambda a, b: b and a % b,
    lambda a, b: a or b,
    lambda a, b: -3 < a <= b < 8,
    lambda a, b: not a,
    lambda a, b: (a << abs(b)) + (a >> abs(b)) + (a & b) - (a | b) * (a ^ ~b),
    lambda a, b: a * 2**40 // 7 + a % 4 + a // -3,
    lambda a, b: min(a, b, 3) * max([a, b]),
    lambda a, b: (a > 0) + (b > 0) + (a in (1, 2, b)),
    lambda a, b: math.ceil(a / 4) + 10 * int(a / 4) + 100 * round(a / 2) + 2 ** abs(b),
]
ON_FLOATS = [
    lambda a, b: a // b if b else 0.5,
    lambda a, b: a % b if b else 0,
    lambda a, b: max(a, b) - min(a, b, 1),
    lambda a, b: a**2 + abs(a) ** 0.5 + (abs(a) + 1) ** b,
    lambda a, b: a ** int(b) if a else 1,
    lambda a, b: math.exp(a / 3) + math.log(abs(b) + 1) + math.tanh(a * 40) + math.erf(b),
    lambda a, b: math.sin(a * 1000) + math.cos(b),
    lambda a, b: math.floor(a) + 10 * math.ceil(b) + 100 * round(a) + 1000 * int(b),
    lambda a, b: math.log1p(abs(a) / 1000) * 1000 + math.expm1(b / 1000) * 1000,
]


def applied(functions, pairs):
    @explorer.kernel(reference=lambda pairs: pairs.new_empty(len(pairs), len(functions)), grid=len)
    def apply(pairs, out, functions=tuple(functions)):
        row = kl.workgroup_id(0)
        for column, function in enumerate(functions):
            out[row, column] = function(*pairs[row])

    return explorer.trace(apply, pairs)


@pytest.mark.parametrize(
    ("functions", "numbers"),
    [
        pytest.param(ON_INTS, (-13, -4, -1, 0, 1, 2, 4, 5, 9, 17), id="ints"),
        pytest.param(ON_FLOATS, (-5.5, -2.0, -0.25, 0.0, 0.5, 1.0, 2.5, 3.75), id="floats"),
    ],
)
def test_a_kernel_computes_what_python_does(device, functions, numbers):
    pairs = list(itertools.product(numbers, numbers))
    given = torch.tensor(pairs)
    expected = torch.tensor([[f(*pair) for f in functions] for pair in pairs], dtype=given.dtype)
    found = applied(functions, given).compile(device, strict=True)(given)
    tolerance = 1e-5 * given.is_floating_point()
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


def test_the_remainder_of_floats_is_exact(device):
    dividends, divisors = (
        (1.0, -1e9, 3e38, 0.0, math.inf),
        (0.1, 7.0, -6.2831855, 1e-9, math.inf, 0),
    )
    pairs = torch.tensor(list(itertools.product(dividends, divisors)))
    found = applied([math.fmod], pairs).compile(device, strict=True)(pairs)[:, 0]
    expected = torch.fmod(*pairs.double().T).float()
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
