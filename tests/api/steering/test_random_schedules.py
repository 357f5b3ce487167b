"""Seeded random schedules on odd sizes agree with eager, or are refused."""

import random

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_close

import explorer

# For each op: which of its loops are parallel, a function, and the shapes of its inputs.
OPS = {
    "mm": ("ppr", lambda a, b: (a @ b + 1).relu(), lambda m, n, k: [(m, k), (k, n)]),
    "bmm": ("pppr", lambda a, b: (a @ b).tanh(), lambda m, n, k: [(3, m, k), (3, k, n)]),
    "amax": ("pr", lambda a: (a - 9).amax(1) * 2, lambda m, n, k: [(m, n)]),
    "amin": ("pr", lambda a: (a.abs() + 1).long().amin(1) + 1, lambda m, n, k: [(m, n)]),
    "remainder": ("pp", lambda a: 99 % (a.abs() + 2).long() + 1, lambda m, n, k: [(m, n)]),
    "sum": ("pr", lambda a: a.exp().sum(1) + 1, lambda m, n, k: [(m, n)]),
    "div": ("pp", lambda a, b: (a / b.exp()).neg(), lambda m, n, k: [(m, n), (n,)]),
    "conv2d": (
        "pppprrr",
        lambda x, w, b: F.conv2d(x, w, b, padding=1).relu(),
        lambda m, n, k: [(2, 3, m, n), (k, 3, 3, 3), (k,)],
    ),
}
STEPS = {
    "mlir-jit": ["tile", "tile", "interchange", "pack", "unroll", "parallelize"],
    "cpu": ["tile"],
    "vulkan": ["parallelize"],
}


def random_schedule(draw, op, device):
    loops, schedule = OPS[op][0], explorer.Schedule(op)

    def sizes(kinds):
        return [draw.choice([0, 1, 2, 3, 4, 8]) * (x in kinds) for x in loops]

    if device != "vulkan" and draw.random() < 0.3:
        schedule = (schedule.fuse if device == "mlir-jit" else schedule.parallelize)(sizes("p"))
    for name in draw.choices(STEPS[device], k=draw.randint(1, 4 if device == "mlir-jit" else 2)):
        order = draw.sample(range(len(loops)), len(loops))
        numbers = {"interchange": order, "pack": draw.randint(0, 1), "unroll": draw.randint(2, 3)}
        schedule = schedule.tile(sizes("pr")) if name == "unroll" else schedule
        given = numbers.get(name, sizes("pr" if name == "tile" else "p"))
        schedule = getattr(schedule, name)(given)
        loops = "".join(loops[n] for n in order) if name == "interchange" else loops
    if device == "vulkan" or draw.random() < 0.4:
        return schedule
    if device == "mlir-jit":
        schedule = schedule.tile([draw.choice([1, 2, 4, 8]) for _ in loops])
    return schedule.vectorize()


def is_accepted(seed, device):
    draw = random.Random(seed)
    op = draw.choice(list(OPS) if device == "mlir-jit" else ["mm", "bmm", "conv2d"])
    _, function, shapes = OPS[op]
    inputs = [torch.randn(x) for x in shapes(*draw.choices([5, 7, 9, 13, 16, 17], k=3))]
    try:
        schedule = random_schedule(draw, op, device)
        program = explorer.trace(function, *inputs).compile(device, schedule=schedule)
    except explorer.ScheduleError:
        return False
    assert_close(program(*inputs), function(*inputs))
    return True


@pytest.mark.parametrize(("device", "count"), [("mlir-jit", 20), ("cpu", 8)])
def test_a_few(device, count):
    assert sum(is_accepted(seed, device) for seed in range(count)) > count / 3


@pytest.mark.parametrize(("device", "count"), [("mlir-jit", 300), ("cpu", 80), ("vulkan", 40)])
@pytest.mark.long
def test_many(device, count):
    assert sum(is_accepted(seed, device) for seed in range(100, 100 + count)) > count / 4
