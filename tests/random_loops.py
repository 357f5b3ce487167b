"""Seeded random loops and branches, whose values may have dynamic sizes."""

import random

import torch
from oracle import assert_close
from random_shapes import Refused

import explorer

STEPS = [
    lambda a, b: a.sin() + b,
    lambda a, b: b * a.cos(),
    lambda a, b: (a - b.sum(-1, keepdim=True)).tanh(),
    lambda a, b: a.flip(0) + 1,
    lambda a, b: a.index_fill(0, torch.tensor([1]), 2.0) - b,
    lambda a, b: torch.ones_like(a),
    lambda a, b: b.clone(),
]


def _block(draw, inputs, outputs, depth):
    """Returns a function from so many tensors of one shape to so many new ones."""
    picks = [(draw.choice(STEPS), *draw.choices(range(inputs), k=2)) for _ in range(outputs)]
    control = (
        _control(draw, outputs, depth - 1) if depth and draw.random() < 0.8 / (3 - depth) else None
    )

    def block(*values):
        new = tuple(step(values[a], values[b]) for step, a, b in picks)
        return control(*new) if control else new

    return block


def _control(draw, count, depth):
    first, second = (_block(draw, count + 1, count, depth) for _ in range(2))
    start, trips = draw.choices(range(count), k=count), draw.choice([0, 1, 2, 3])

    def branch(*values):
        return torch.cond(values[0].sum() > 0, first, second, (*values, values[0] * 2))

    def loop(*values):
        def body(n, *state):
            return n + 1, *first(*state, values[-1])

        carried = torch.tensor(0), *(values[n].clone() for n in start)
        _, *ends = torch.while_loop(lambda n, *_: n < trips, body, carried)
        return (*ends[1:], ends[0] + values[0])

    return draw.choice([loop, loop, branch])


def check_loops(seed, device):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    function, width = _block(draw, 1, draw.randint(1, 4), 2), draw.choice([3, 16, 700])
    x, free = torch.randn(4, 5, width), draw.choice([(), (0,), (0, 1), (0, 1), (0, 1, 2)])
    program = explorer.trace(function, explorer.dynamic(x, *free) if free else x).compile(device)
    if program.fallbacks:
        raise Refused(program.fallbacks)
    for given in (x, torch.randn(7 if free else 4, 5, width)):
        with torch.compiler.set_stance("force_eager"):
            assert_close(program(given), function(given), atol=2e-3, rtol=2e-3)
