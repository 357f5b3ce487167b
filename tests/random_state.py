"""Seeded random models that keep nested Python state, checked over several calls against a twin.

A model whose state keeps its form must be served. Any other may be refused, but not be wrong.
"""

import collections
import random
import types

import numpy
import torch
from oracle import assert_close
from random_shapes import Refused
from torch import nn

import explorer

CALLS = 5


class Slotted:
    __slots__ = ("item",)


def _with_item(holder, item):
    holder.item = item
    return holder


def _put(holder, item):
    holder[0] = item


_ATTRIBUTE = (lambda holder: holder.item, _with_item)
_INDEX = (lambda holder: holder[0], _put)
# How to make a box around one item, how to read it, and how to assign to it, if that can be done.
BOXES = [
    (lambda item: [item, "label"], *_INDEX),
    (lambda item: {0: item}, *_INDEX),
    (lambda item: collections.OrderedDict({0: item}), *_INDEX),
    (lambda item: collections.deque([item]), *_INDEX),
    (lambda item: (item, 3), _INDEX[0], None),
    (lambda item: types.SimpleNamespace(item=item), *_ATTRIBUTE),
    (lambda item: _with_item(Slotted(), item), *_ATTRIBUTE),
]


def _ones(x):
    return torch.ones(x.shape)


def _draw(generator):
    return int(generator.random() * 9)


# A first value, and a step from a value and an input to the next value and a term of the result.
STEADY = [
    (_ones, lambda h, x: (h + x, h)),
    (_ones, lambda h, x: (h.add_(x).remainder_(7), h * 2)),
    (lambda x: [x + n for n in range(4)], lambda q, x: ([*q[1:], x + 1], q[0])),
    (lambda x: (x * 2, x * 3), lambda pair, x: ((pair[1], pair[0] - x), pair[0])),
    (lambda x: None, lambda _, x: (x * 3, x)),
    (lambda x: None, lambda c, x: (c := torch.arange(x.shape[-1]) if c is None else c, x * c)),
    (lambda x: 2, lambda n, x: (n, x * n)),
]
LOGS = [
    (lambda x: 0, lambda n, x: (n + 1, x)),
    (lambda x: [], lambda log, x: (log.append(x.sum()) or log, x)),
    (lambda x: random.Random(0), lambda g, x: (g, x + (_draw(g) > 9))),
]
UNSTEADY = [
    (lambda x: None, lambda h, x: (h := x * 1 if h is None else h + x, h)),
    (lambda x: 0, lambda n, x: (n + 1, x * n)),
    (lambda x: 0, lambda n, x: (n + 1, x * (n % 5 == 4))),
    (lambda x: True, lambda flag, x: (not flag, x if flag else -x)),
    (lambda x: [], lambda past, x: (past.append(x * 1) or past, sum(past))),
    (lambda x: [], lambda past, x: ([*past, 0], x * (len(past) > 3))),
    (lambda x: x[None] * 1, lambda h, x: (h := torch.cat([h, x[None]]), h.sum(0))),
    (lambda x: [x * 0] * 4, lambda q, x: ([*q[1:], x + 1], q[0])),
    (lambda x: [None] * 4, lambda q, x: ([*q[1:], x + 1], x if q[0] is None else q[0])),
    (lambda x: {"a"}, lambda s, x: (s.add(len(s)) or s, x * len(s))),
    (lambda x: random.Random(0), lambda g, x: (g, x + _draw(g))),
    (lambda x: numpy.random.default_rng(0), lambda g, x: (g, x * (_draw(g) > 0))),
]


class Cell:
    """One piece of state, in boxes. Those from `rebuilt` inwards are made anew by each call."""

    def __init__(self, draw, rules):
        self.first, self.step = draw.choice(rules)
        self.boxes = [BOXES[0], *draw.choices(BOXES, k=draw.choice([0, 1, 2, 3, 8]))]
        assignable = [depth for depth, box in enumerate(self.boxes) if box[2]]
        self.rebuilt = draw.choice(assignable) + 1
        self.home = draw.choice(["module", "closure", "argument"])
        is_assignable = bool(self.boxes[-1][2]) and self.home != "argument"
        self.is_steady = rules is STEADY or (rules is LOGS and is_assignable)
        if self.home == "argument" and self.first(torch.ones(1)) is None:
            self.is_steady = False  # the next call's argument is of another kind

    def boxed(self, item, start=0):
        for make, _, _ in reversed(self.boxes[start:]):
            item = make(item)
        return item

    def opened(self, holder, depth=None):
        for _, read, _ in self.boxes[:depth]:
            holder = read(holder)
        return holder

    def advance(self, state, x):
        item, term = self.step(self.opened(state), x)
        assign = self.boxes[self.rebuilt - 1][2]
        assign(self.opened(state, self.rebuilt - 1), self.boxed(item, self.rebuilt))
        return term


class Keeper(nn.Module):
    def __init__(self, cells, states):
        super().__init__()
        self.cells, self.states = cells, states

    def forward(self, x):
        return x + sum(cell.advance(s, x) for cell, s in zip(self.cells, self.states, strict=True))


def build(cells, example):
    """A callable, its argument, and a view of what the state holds."""
    homes = {
        name: [c for c in cells if c.home == name] for name in ("module", "closure", "argument")
    }
    states = {name: [c.boxed(c.first(example)) for c in homes[name]] for name in homes}
    module, captured = nn.Sequential(Keeper(homes["module"], states["module"])), states["closure"]
    in_closure, in_argument = homes["closure"], homes["argument"]

    def model(x, given):
        pairs = [*zip(in_closure, captured, strict=True), *zip(in_argument, given, strict=True)]
        return module(x) + sum(cell.advance(state, x) for cell, state in pairs)

    def held(*names):
        return [
            _plain(cell.opened(state))
            for name in names
            for cell, state in zip(homes[name], states[name], strict=True)
        ]

    return model, states["argument"], held


def _plain(item):
    if isinstance(item, list | tuple):
        return [_plain(x) for x in item]
    if isinstance(item, random.Random):
        return item.getstate()
    if isinstance(item, numpy.random.Generator):
        return item.bit_generator.state
    return item.tolist() if torch.is_tensor(item) else item


def check_state(seed, device):
    draw, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    rules = draw.choices([STEADY, LOGS, UNSTEADY], [8, 2, 1], k=draw.randint(1, 4))
    cells = [Cell(draw, listed) for listed in rules]
    shape = [draw.choice([1, 2, 3, 7, 17, 33, 257]) for _ in range(draw.randint(1, 2))]
    example, *inputs = torch.randint(5, (1 + CALLS, *shape), generator=generator).float()
    (model, ours, held), (twin, theirs, twin_held) = build(cells, example), build(cells, example)
    program = explorer.trace(model, example, ours).compile(device)
    everywhere = ("module", "closure", "argument")
    assert held(*everywhere) == twin_held(*everywhere), "the trace changed the model"
    at_first = held("module", "closure")
    for x in inputs:
        try:
            verification = program.verify(x, ours)
            actual = program(x, ours)
        except explorer.ExplorerError as refusal:
            if all(cell.is_steady for cell in cells):
                raise
            raise Refused(refusal) from None
        assert_close(actual, twin(x, theirs), rtol=0, atol=0)
        assert verification.ok, str(verification)
        assert held("argument") == twin_held("argument"), "the argument is not eager's"
        assert held("module", "closure") == at_first, "the program or verify changed the model"
