"""Seeded random programs of ops, views, writes and steps, checked against eager.

Every tensor holds small whole numbers, whatever its dtype, so results must be equal exactly.
Run this file for a long sweep of these and the other kinds of random program.
"""

import argparse
import collections
import random
import sys
import warnings
from dataclasses import astuple

import layer_programs
import sweeping
import torch
from oracle import assert_close, assert_like_eager, watch_inputs
from random_dags import check_dag, check_training
from random_kernels import check_kernel
from random_loops import check_loops
from random_shapes import Refused, check_shapes
from random_sharing import check_sharing
from random_state import check_state
from torch.nn import functional as F

import explorer
from explorer import lazy

DTYPES = [torch.float32] * 4 + [torch.int64, torch.bool, torch.int32, torch.uint8, torch.int8]
DTYPES += [torch.float16, torch.bfloat16, torch.float64]


def _dim(x, n):
    return n % max(1, x.dim())


def _whole(x):
    """An inexact result, scaled so that it is unlikely to fall on a tie, and rounded."""
    return (x * 7.31).round()


def _rows(x, y, n):
    return y.flatten()[: 1 + n].long() % len(x)


VIEWS = [
    lambda x, y, n: x.transpose(_dim(x, n), -1),
    lambda x, y, n: x.reshape(-1, 1 + n % 3),
    lambda x, y, n: x.unsqueeze(_dim(x, n)),
    lambda x, y, n: x[..., n % 2 :: 1 + n % 3],
    lambda x, y, n: x[n % len(x)],
    lambda x, y, n: x.diagonal(n % 2),
    lambda x, y, n: x.chunk(2, _dim(x, n))[-1],
]
OPS = [
    lambda x, y, n: x + y,
    lambda x, y, n: x * y - n,
    lambda x, y, n: torch.maximum(x, y),
    lambda x, y, n: x // (y.abs() + 1),
    lambda x, y, n: x % (n + 2),
    lambda x, y, n: x < y,
    lambda x, y, n: torch.where(x > n % 3, x, y),
    lambda x, y, n: x.abs().to(DTYPES[n % len(DTYPES)]),
    lambda x, y, n: x.sum(_dim(x, n), keepdim=n % 2 == 0),
    lambda x, y, n: x.amax(_dim(x, n)),
    lambda x, y, n: x.argmin(_dim(x, n)),
    lambda x, y, n: x.any(_dim(x, n)),
    lambda x, y, n: x.cumsum(_dim(x, n)),
    lambda x, y, n: x.sort(dim=_dim(x, n), stable=True)[n % 2],
    lambda x, y, n: x @ x.mT,
    lambda x, y, n: x.float() @ y.float(),
    lambda x, y, n: torch.cat([x, x.flip(-1), x], _dim(x, n)),
    lambda x, y, n: x.roll(n, _dim(x, n)),
    lambda x, y, n: x.tril(n % 3 - 1),
    lambda x, y, n: x.repeat(2, *[1] * x.dim()),
    lambda x, y, n: F.pad(x, (n % 3, 1 - n % 2), value=1),
    lambda x, y, n: x[_rows(x, y, n)],
    lambda x, y, n: x.gather(-1, x.long() % x.shape[-1]),
    lambda x, y, n: x.scatter_add(0, x.long() % len(x), x),
    lambda x, y, n: x.index_fill(0, _rows(x, y, n), n % 4),
    lambda x, y, n: x.select_scatter(y.flatten()[0].to(x.dtype).expand(x.shape[1:]), 0, n % len(x)),
    lambda x, y, n: x.clone(),
    lambda x, y, n: torch.full_like(x, n) + torch.arange(x.shape[-1]),
    lambda x, y, n: torch.ones_like(x).sum(_dim(x, n)),
    lambda x, y, n: _whole(x.float().softmax(_dim(x, n))),
    lambda x, y, n: _whole(x.float().tanh() + y.float().sigmoid()),
    lambda x, y, n: _whole(F.layer_norm(x.float(), x.shape[-1:])),
    lambda x, y, n: F.max_pool2d(x.float()[None], 2, 1 + n % 2, n % 2),
    lambda x, y, n: F.conv1d(x.float(), x.float()[None, :, :2], padding=n % 2),
]
WRITES = [
    lambda x, y, n: x.add_(1),
    lambda x, y, n: x.mul_(y.clone()).clamp_(0, 9),
    lambda x, y, n: x.fill_(n % 4),
    lambda x, y, n: x.copy_(y.abs()),
    lambda x, y, n: x.masked_fill_(y > 1, n % 4),
    lambda x, y, n: x.__setitem__(_rows(x, y, n), n % 4),
]
STEP = "step"


def _tamed(x):
    return x if x.dtype == torch.bool else x.clamp(-9 * x.dtype.is_signed, 9)


def _act(tensors, action, i, j, n):
    result = action(tensors[i], tensors[j], n)
    if action not in WRITES:
        if not 0 < result.numel() <= 400 or result.dim() > 4:
            raise ValueError("not a useful size")
        tensors.append(result if action in VIEWS else _tamed(result))


def inputs_of(seed):
    draw, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    shape = [draw.choice([1, 2, 3, 4, 5, 8, 9]) for _ in range(draw.randint(2, 3))]
    shapes = [shape, shape[1:], [shape[-1], draw.randint(1, 5)]]
    return [torch.randint(5, s, generator=generator).to(draw.choice(DTYPES)) for s in shapes]


def script_of(seed, length=20):
    """Actions that eager accepts. Each prefers the latest tensors, so that chains grow long."""
    draw, script = random.Random(seed), []
    while len(script) < length:
        tensors = play(script, inputs_of(seed))
        i, j = (max(0, len(tensors) - 1 - int(draw.expovariate(0.3))) for _ in range(2))
        step = (draw.choice([*VIEWS * 2, *OPS, *WRITES * 2, STEP, STEP]), i, j, draw.randrange(12))
        try:
            play([step], tensors)
        except (RuntimeError, IndexError, TypeError, ValueError):
            continue
        script.append(step)
    return script


def play(script, inputs, step=lambda: None):
    tensors = list(inputs)
    for action, *choices in script:
        step() if action is STEP else _act(tensors, action, *choices)
    return tensors


def check_traced(seed, device):
    """Half of the tensors are dropped, so that the compiler is free to fuse."""
    script = script_of(seed)
    assert_like_eager(
        lambda *inputs: play(script, inputs)[::-2],
        *inputs_of(seed),
        device=device,
        strict=False,
        rtol=0,
        atol=0,
    )


def check_lazy(seed, device):
    script = script_of(seed)
    lazy.initialize(device)
    try:
        actual = play(script, [x.to("lazy") for x in inputs_of(seed)], lazy.mark_step)
        lazy.mark_step()
        assert_close([x.cpu() for x in actual], play(script, inputs_of(seed)), rtol=0, atol=0)
    finally:
        lazy.shutdown()


def check_layers(seed, device):
    draw = random.Random(seed)
    with layer_programs.every_size_is_large(), torch.no_grad():
        layer_programs.random_layers(draw, draw.choice(list(layer_programs.KINDS))).checked(device)


KINDS = {
    **{"traced": check_traced, "lazy": check_lazy, "sharing": check_sharing, "state": check_state},
    **{"shapes": check_shapes, "layers": check_layers, "loops": check_loops},
    **{"dag": check_dag, "training": check_training, "kernel": check_kernel},
}
# Of each kind in a sweep. The cheap and the fruitful come up more often.
SHARES = dict.fromkeys(KINDS, 1) | {"state": 4, "shapes": 13, "layers": 3, "dag": 19, "kernel": 4}
SHARES["loops"] = 3


def outcome_of(case):
    """Runs a case such as "cpu dag 7", and returns right, refused or wrong, and the details."""
    device, kind, seed = case.split()
    check = KINDS[kind]
    try:
        check(int(seed), device)
    except Refused as refusal:
        return "refused", " ".join(str(refusal).split())[:200]
    except Exception as error:
        return "wrong", f"{error!r:.400}"
    return "right", ""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", action="append", help="default: cpu and vulkan")
    parser.add_argument("--kind", action="append", choices=KINDS, help="default: all")
    parser.add_argument("--first", type=int, default=100, help="the first seed")
    parser.add_argument("--count", type=int, default=300, help="of programs on each device")
    parser.add_argument("--refusals", action="store_true", help="print each, not only their number")
    sweeping.add_arguments(parser)
    options, counts = parser.parse_args(), collections.Counter()
    torch.set_num_threads(1)
    watch_inputs()
    warnings.simplefilter("ignore")
    explorer.trace(torch.sin, explorer.dynamic(torch.ones(2), 0)).to_string()  # imports, once
    seeds = range(options.first, options.first + options.count)
    kinds = [kind for kind in options.kind or KINDS for _ in range(SHARES[kind])]
    devices = options.device or ("cpu", "vulkan")
    cases = [f"{device} {kinds[seed % len(kinds)]} {seed}" for device in devices for seed in seeds]
    for case, result in sweeping.run(outcome_of, cases, options):
        outcome, details = astuple(result) if isinstance(result, sweeping.Stopped) else result
        counts[outcome] += 1
        if outcome != "right" and (outcome != "refused" or options.refusals):
            print(f"{case}: {outcome}: {details}", flush=True)
    print(f"{len(cases)} programs: {', '.join(f'{n} {name}' for name, n in counts.items())}")
    return bool(counts.keys() - {"right", "refused"})


if __name__ == "__main__":
    sys.exit(main())
