"""Seeded random programs whose tensors all have one shape, and which often repeat themselves.

The compiler merges what is equal and reuses memory of the same size. These give it every chance.
"""

import random

import torch
from oracle import assert_like_eager
from torch.nn import functional as F

SIDES = (4, 4, 32)  # the larger is split among workgroups
OPS = [
    lambda x, y, z, n: (x + y) % 5,
    lambda x, y, z, n: (x * y - z + n) % 5,
    lambda x, y, z, n: torch.maximum(x, y + n) % 5,
    lambda x, y, z, n: (x @ y) % 5,
    lambda x, y, z, n: torch.addmm(x, y, z) % 5,
    lambda x, y, z, n: (x + y.sum(n % 2, keepdim=True)) % 5,
    lambda x, y, z, n: x.t(),
    lambda x, y, z, n: x.roll(n, n % 2),
    lambda x, y, z, n: x.cumsum(n % 2) % 5,
    lambda x, y, z, n: torch.full_like(x, n % 2),
]
JOINS = [
    lambda x, y, z, n: torch.stack([x, y, z]).sum(0) % 5,
    lambda x, y, z, n: torch.stack([x + 1, x * y, x - z]).amax(0) % 5,
    lambda x, y, z, n: torch.cat([x, y, z], n % 2).view(len(x), 3, -1).sum(1) % 5,
    lambda x, y, z, n: torch.cat([x[:1] + 1, y[:1] * x[:1], z[2:] - 1]),
    lambda x, y, z, n: torch.cat([x[:2] + y[:2], x[2:] * z[2:]]),
    lambda x, y, z, n: torch.cat([x[n:], y[:n]]),
    lambda x, y, z, n: (torch.cat([x + 1, x * y]).view(len(x), -1) @ z.repeat(2, 1)) % 5,
    lambda x, y, z, n: torch.stack([(s := x % 3) + 1, s * y]).prod(0) % 5,
    lambda x, y, z, n: (x - x.amin(n % 2, keepdim=True)).select_scatter(x.amin(n % 2), 0, n),
    lambda x, y, z, n: x.select_scatter(y[0] + 1, 0, n).select_scatter(y[0] * 2, 0, 3 - n // 2),
    lambda x, y, z, n: x.slice_scatter(y[:2] + 1, 0, 0, 2).slice_scatter(y[:2] * 2, 0, 1, 3),
    lambda x, y, z, n: F.pad(x[2:] + y[2:], (0, 0, n % 3, 2 - n % 3)),
    lambda x, y, z, n: x.select_scatter(y[0] + z[0], 0, n),
    lambda x, y, z, n: x.select_scatter(y[0] * 2, 0, n),
    lambda x, y, z, n: x.select_scatter(y.sum(0) % 5, 1, n),
    lambda x, y, z, n: x.slice_scatter(y[:2], 0, n % 3, n % 3 + 2),
    lambda x, y, z, n: x.index_add(0, y[0].long() % len(x), z) % 5,
]


def script_of(seed, inputs, length=24):
    """A third of the steps repeat an earlier one, but for one choice."""
    draw, script = random.Random(seed), []
    for known in range(inputs, inputs + length):
        operands = [draw.randrange(known) if draw.random() < 0.5 else known - 1 for _ in range(3)]
        step = [draw.choice(OPS + JOINS), *operands, draw.randrange(4)]
        if script and draw.random() < 1 / 3:
            earlier, changed = list(draw.choice(script[-4:])), draw.randint(1, 4)
            earlier[changed] = step[changed]
            step = earlier
        script.append(step)
    return script


def check_sharing(seed, device):
    generator = torch.Generator().manual_seed(seed)
    side = random.Random(seed).choice(SIDES)
    inputs = torch.randint(5, (6, side, side), generator=generator).float().unbind()
    script = script_of(seed, len(inputs))

    def play(*tensors):
        tensors, unread = list(tensors), set()
        for op, *operands, n in script:
            tensors.append(op(*(tensors[i] for i in operands), n))
            unread = unread - {operands[0]} | {len(tensors) - 1}
        # A result gets memory of its own, so most programs return only what they make of it.
        return [tensors[i] @ tensors[0] if seed % 5 else tensors[i] for i in sorted(unread)]

    assert_like_eager(play, *(x.clone() for x in inputs), device=device, rtol=0, atol=0)
