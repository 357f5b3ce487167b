"""Small kernels that the tests of the language share."""

import inspect

import torch

import explorer
from explorer import language as kl


def line_of(function, text):
    lines, first = inspect.getsourcelines(
        getattr(function, "definition", None).function
        if isinstance(function, explorer.Kernel)
        else function
    )
    return first + next(n for n, line in enumerate(lines) if text in line)


def squashed(value):
    return value / kl.sqrt(1 + value * value)


@explorer.kernel(
    reference=lambda x: (x / (1 + x * x).sqrt()).sum(1), grid=lambda x: len(x), workgroup=4
)
def squashed_sum(x, out):
    row, thread = kl.workgroup_id(0), kl.thread_id(0)
    partial, total = kl.shared(4), 0.0
    for column in range(thread, x.shape[1], 4):
        total += squashed(x[row, column])
    partial[thread] = total
    kl.barrier()
    if thread == 0:
        out[row] = kl.load(partial, 0, 4).sum()


def tiles(a, b, ROWS, COLUMNS):
    return kl.ceil_div(a.shape[0], ROWS), kl.ceil_div(b.shape[1], COLUMNS)


@explorer.kernel(reference=torch.mm, grid=tiles)
def matmul(a, b, c, ROWS=2, COLUMNS=4):
    row, column = ROWS * kl.workgroup_id(0), COLUMNS * kl.workgroup_id(1)
    total = kl.zeros(ROWS, COLUMNS)
    for k in range(a.shape[1]):
        total += kl.load(a, (row, k), (ROWS, 1)) * kl.load(b, (k, column), (1, COLUMNS))
    kl.store(c, (row, column), total)


def both_ways(x, y, scale=2.0):
    return x * y * scale, x - y


@explorer.kernel(reference=both_ways, grid=lambda x, y: len(x))
def product_and_difference(x, y, product, difference, scale=2.0):
    i = kl.workgroup_id(0)
    product[i], difference[i] = x[i] * y[i] * scale, x[i] - y[i]


@explorer.kernel(reference=lambda x, at: x[at], grid=lambda x, at: len(at))
def gather(x, at, out):
    i = kl.workgroup_id(0)
    out[i] = x[at[i]]
