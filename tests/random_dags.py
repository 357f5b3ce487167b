"""Seeded random DAGs of reductions, broadcasts and matmuls, and real optimizer steps.

Values have several users and programs have several results, so the compiler must choose what to
fuse and what to store. Floats are not kept whole, since the ops that would do so change those
choices. Instead a result may be as far from the f64 one as rounding each step could take it.
"""

import copy
import functools
import math
import random

import torch
from random_shapes import Refused
from torch import nn
from torch.nn import functional as F

import explorer
from explorer import lazy

SIZES = (1, 2, 3, 4, 7, 8, 16, 17, 32, 33, 64, 64, 100, 128, 257)
MOST_ELEMENTS = 70_000
NOISE, MARGIN = 1e-6, 30  # the relative error given to each step, and the multiple that is allowed

# Each op is continuous, so a rounding cannot change a result by much.
UNARY = [
    *(torch.neg, torch.abs, torch.relu, torch.tanh, torch.sigmoid, torch.square, F.gelu),
    lambda x: x * 0.9,
    lambda x: x + 1,
    lambda x: (x.square() + 1).rsqrt(),
    lambda x: x.clamp(-1, 2),
    lambda x: x.double().to(x.dtype),
]
BINARY = [
    *[torch.add, torch.sub, torch.mul] * 3,
    torch.maximum,
    lambda x, y: x / (y.abs() + 1),
    lambda x, y: torch.add(x, y, alpha=-0.1),
    lambda x, y: torch.lerp(x, y, 0.25),
]
REDUCTIONS = [
    *[torch.sum] * 9,
    *(torch.mean, torch.mean, torch.amax, torch.amin, torch.logsumexp),
    lambda x, dims, keepdim: x.var(dims, keepdim=keepdim, correction=0),
    lambda x, dims, keepdim: torch.linalg.vector_norm(x, dim=dims, keepdim=keepdim),
]


def unary(draw, x):
    op = draw.choice(UNARY)
    return lambda x, y: op(x)


def binary(draw, x):
    op, is_swapped = draw.choice(BINARY), draw.random() < 0.5
    return lambda x, y: op(y, x) if is_swapped else op(x, y)


def reduction(draw, x):
    op, keep = draw.choice(REDUCTIONS), draw.random() < 0.5
    dims = draw.sample(range(x.dim()), min(x.dim(), draw.choice([1, 1, 1, 2, 4, 4])))
    return lambda x, y: op(x, dims, keepdim=keep)


def normalization(draw, x):
    dim = draw.randrange(x.dim())
    return draw.choice(
        [
            lambda x, y: x.softmax(dim),
            lambda x, y: x.log_softmax(dim),
            lambda x, y: F.layer_norm(x, x.shape[-1:], eps=0.1),
            lambda x, y: x.cumsum(dim),
        ]
    )


def movement(draw, x):
    dim, order = draw.randrange(x.dim()), draw.sample(range(x.dim()), x.dim())
    return draw.choice(
        [
            *[lambda x, y: x.permute(order)] * 3,
            lambda x, y: x.unsqueeze(dim + 1),
            lambda x, y: x.flatten(dim - 1, dim),
            lambda x, y: x.reshape(y.shape),
            lambda x, y: x.expand_as(y),
            lambda x, y: x.select(dim, -1),
            lambda x, y: x.flip(dim),
            lambda x, y: x.roll(3, dim),
            lambda x, y: torch.cat([x, y], dim),
            lambda x, y: torch.cat(x.chunk(2, dim)[::-1], dim),
        ]
    )


def matmul(draw, x):
    return draw.choice([lambda x, y: x @ y, lambda x, y: x @ y.mT, lambda x, y: x.mT @ y])


# Each step of a chain takes the result of the one before it.
CHAINS = [
    *[(reduction, binary, reduction)] * 5,
    (reduction, binary, unary, reduction),
    (reduction, unary, binary, reduction),
    (binary, reduction, binary, binary, reduction),
    (reduction, movement, binary, reduction),
    (matmul, binary, reduction),
    (movement, matmul),
    (movement, binary),
    *((step,) for step in (binary, binary, unary, reduction, movement, normalization)),
]


def _script(draw, inputs, length):
    """Returns steps that eager accepts, each with the positions of its two operands."""
    script, values = [], list(inputs)

    def any_value():
        """Large ones more often, or soon all would be scalars."""
        return draw.choices(range(len(values)), [x.numel() ** 0.5 for x in values])[0]

    def append(kind, first):
        for _ in range(10):
            second = any_value() if draw.random() < 0.7 else draw.randrange(len(values))
            x, y = values[first], values[second]
            try:
                step = kind(draw, x)
                shape = step(x.to("meta"), y.to("meta")).shape
            except (RuntimeError, IndexError, ValueError):
                continue
            is_small = math.prod(shape) <= MOST_ELEMENTS and len(shape) <= 4
            if is_small and (result := step(x, y)).abs().max() < 1e12:
                script.append((step, first, second))
                values.append(result)
                return len(values) - 1
        return first

    while len(script) < length:
        latest = any_value()
        for kind in draw.choice(CHAINS):
            latest = append(kind, latest)
    return script


def _play(script, results, *inputs, after_step=lambda x: x):
    values = list(inputs)
    for step, i, j in script:
        values.append(after_step(step(values[i], values[j])))
    return [values[n] for n in results]


def _with_noise(x):
    """In proportion to the tensor's size as well as each element's, as for a sum that cancels."""
    return x + NOISE * torch.randn_like(x) * (x.abs() + x.abs().mean())


def _assert_within_rounding(actual, exact, noisy):
    for n, (ours, want, *others) in enumerate(zip(actual, exact, *noisy, strict=True)):
        assert ours.shape == want.shape, f"result {n} has the shape {ours.shape}"
        allowed = MARGIN * max((other - want).abs().max() for other in others) + 1e-6
        error = (ours - want).abs().max()
        assert error <= allowed, f"result {n} is off by {error:.3g}, past {allowed:.3g}"


def check_dag(seed, device):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    shape = [MOST_ELEMENTS, 2]
    while math.prod(shape) > MOST_ELEMENTS:
        sizes = draw.sample(SIZES, 3)
        shape = draw.choices(sizes, k=draw.choice([2, 2, 2, 3, 3, 4]))
    shapes = [shape, shape, draw.choice([shape, shape[1:], [*shape[:-1], 1], shape[::-1]])]
    inputs = [torch.randn(each) + 0.5 for each in shapes]
    script = _script(draw, inputs, draw.randint(3, 14))
    made = range(len(inputs), len(inputs) + len(script))
    read = {n for _, *operands in script for n in operands}
    results = [n for n in made if n not in read or draw.random() < 0.35]
    function = functools.partial(_play, script, results)

    examples = inputs
    if draw.random() < 0.2 and shape[0] > 1:
        free = [[d for d, n in enumerate(x.shape) if n == shape[0]] for x in inputs]
        pairs = zip(inputs, free, strict=True)
        examples = [explorer.dynamic(x, *dims) if dims else x for x, dims in pairs]
    try:
        computation = explorer.trace(lambda *inputs: function(*inputs), *examples)
    except explorer.ExplorerError as error:
        if examples is inputs:
            raise
        raise Refused(error) from None
    doubles = [x.double() for x in inputs]
    noisy = [function(*doubles, after_step=_with_noise) for _ in range(4)]
    _assert_within_rounding(computation.compile(device)(*inputs), function(*doubles), noisy)


# A large eps keeps the update of a gradient near zero from hanging on its rounding.
OPTIMIZERS = [
    functools.partial(torch.optim.SGD, lr=0.05, momentum=0.9),
    functools.partial(torch.optim.SGD, lr=0.05, momentum=0.8, nesterov=True, weight_decay=0.01),
    functools.partial(torch.optim.Adam, lr=0.01, eps=1e-2, amsgrad=True),
    functools.partial(torch.optim.AdamW, lr=0.01, eps=1e-2),
    functools.partial(torch.optim.RMSprop, lr=0.01, eps=1e-2, momentum=0.5, centered=True),
    functools.partial(torch.optim.Adagrad, lr=0.05, eps=1e-2),
]
LOSSES = [
    F.mse_loss,
    *[lambda y, target: (y * target).sum() / len(y)] * 2,
    lambda y, target: F.cross_entropy(y, target.softmax(-1)),
    lambda y, target: (y * target).sum() / (y.square().sum() + 1),
    lambda y, target: (y - y.mean(0) - target).square().mean(),
]


def check_training(seed, device):
    """Three steps on the lazy device, where the optimizer's update joins the backward pass."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    batch, width, hidden, classes = draw.choices(SIZES[3:-1], k=4)
    norm = draw.choice([nn.Identity, nn.LayerNorm, nn.BatchNorm1d, nn.RMSNorm])(hidden)
    activation = draw.choice([nn.Tanh, nn.GELU, nn.SiLU])()
    model = nn.Sequential(nn.Linear(width, hidden), norm, activation, nn.Linear(hidden, classes))
    model = draw.choice([model, nn.Linear(width, classes)])
    ends = [draw.random() < 0.5, draw.random() < 0.5, True]  # else the next step joins the graph
    make_optimizer, loss_of = draw.choice(OPTIMIZERS), draw.choice(LOSSES)
    clips, decays = draw.random() < 0.5, draw.random() < 0.5
    batches = [(torch.randn(batch, width), torch.randn(batch, classes)) for _ in range(3)]

    def train(place, end_step=lambda: None):
        own = copy.deepcopy(model).to(place)
        optimizer, reports = make_optimizer(own.parameters()), []
        for (x, target), is_end in zip(batches, ends, strict=True):
            optimizer.zero_grad()
            loss = loss_of(own(x.to(place)), target.to(place))
            if decays:
                loss = loss + 1e-3 * sum(p.square().sum() for p in own.parameters())
            loss.backward()
            if clips:
                reports.append(nn.utils.clip_grad_norm_(own.parameters(), 0.5))
            optimizer.step()
            reports.append(loss.detach())
            if is_end:
                end_step()
        return [x.cpu() for x in (*reports, *own.state_dict().values())]

    lazy.initialize(device)
    try:
        actual = train("lazy", lazy.mark_step)
    finally:
        lazy.shutdown()
    torch.testing.assert_close(actual, train("cpu"), rtol=1e-3, atol=1e-4)
