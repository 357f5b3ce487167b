"""Seeded random programs at awkward sizes, fixed and dynamic, with any number of operands.

A step draws its options for an example tensor, and gives a function of that tensor. Steps keep to
small whole numbers, so results must be equal exactly; only a program's last step may round.
"""

import functools
import math
import random
from concurrent.futures import ThreadPoolExecutor

import torch
from oracle import assert_close
from torch._subclasses import FakeTensorMode
from torch.nn import functional as F

import explorer
from explorer.recording.torch_private import quiet_inference

SHORT = (1, 1, 2, 3, 3, 5, 7, 9, 13, 17, 31, 33, 65, 129, 257)  # primes, and one past a tile
LONG = (1025, 8193, 32771, 65537, 70001, 131101)
COUNTS = (2, 3, 15, 16, 17, 31, 32, 33, 65)
FACTORS = (0.5, 0.7, 1, 1.05, 1.15, 1.5, 2, 2.05, 3)
DTYPES = [torch.float32] * 8 + [torch.int64, torch.int32, torch.uint8, torch.bool]
DTYPES += [torch.float16, torch.bfloat16, torch.float64]
MOST_ELEMENTS = 400_000


class Refused(Exception):
    """The product has said that it cannot keep a size dynamic. That is allowed, and counted."""


def _numbers(draw, shape, dtype=torch.float32):
    generator = torch.Generator().manual_seed(draw.getrandbits(32))
    return torch.randint(2 if dtype == torch.bool else 5, shape, generator=generator).to(dtype)


def _wide(x):
    """Eager's partial sums in a narrow float type depend on its threads."""
    return x.float() if x.is_floating_point() and x.itemsize < 4 else x


def _tamed(x):
    """Small again, and still wrong if it was off by one."""
    return x if x.dtype == torch.bool else (x.long() & 7).to(x.dtype)


def _dim(draw, x):
    return draw.choice([draw.randrange(x.dim()), x.shape.index(max(x.shape))])


def _dims(draw, x):
    return sorted({_dim(draw, x) for _ in range(draw.randint(1, 3))})


def pointwise(draw, x):
    dim = _dim(draw, x)
    return draw.choice(
        [
            lambda x: x * x + 1,
            lambda x: x > 1,
            lambda x: torch.where(x > 2, x, x.flip(dim)),
            lambda x: x * x.amax(dim, keepdim=True),
            lambda x: x + torch.arange(x.shape[-1]),
        ]
    )


def move(draw, x):
    dim, n = _dim(draw, x), draw.randint(1, 3)
    return draw.choice(
        [
            lambda x: x.transpose(dim, -1),
            lambda x: x.flatten(dim),
            lambda x: x.unsqueeze(dim),
            lambda x: x[..., n - 1 :: n],
            lambda x: x.roll(n, dim),
            lambda x: torch.cat([x, x.flip(dim)], dim),
            lambda x: F.pad(x, (n, n - 2), value=1),
            lambda x: F.pad(x.float(), (n, 1) * (x.dim() - 2), ("reflect", "replicate")[n % 2]),
            lambda x: x.unfold(dim, n, 2),
            lambda x: x.tril(n - 2),
        ]
    )


def reduce(draw, x):
    dims, dim, keep = _dims(draw, x), _dim(draw, x), draw.random() < 0.7
    return draw.choice(
        [
            *[lambda x: _wide(x).sum(dims, keepdim=keep)] * 3,
            lambda x: x.amin(dims, keepdim=keep),
            lambda x: (x.float() * x.float().cumsum(dim)).argmax(dim, keepdim=keep),
            lambda x: (x > 3).any(dim, keepdim=keep),
            lambda x: _wide(x).cumsum(dim),
            lambda x: (x.float().clamp_max(1) * 2 - 1).cumprod(dim),
            lambda x: x.cummax(dim).indices,
        ]
    )


def pairs(draw, x):
    """Reads one reduction in two ways."""
    dim, reduction = _dim(draw, x), draw.choice([torch.sum, torch.amax])
    combine = draw.choice(
        [
            lambda x, y: y - 2 * y.transpose(dim, dim - 1),
            lambda x, y: y.transpose(dim, -1) + (x * y).amin(dim, keepdim=True),
            lambda x, y: x * y + y.flip(dim - 1),
            lambda x, y: (y * y.transpose(dim, 0)).sum(dim - 1),
        ]
    )
    return lambda x: combine(x.float(), reduction(x.float(), dim, keepdim=True).clamp_max(99))


def index(draw, x):
    dim, edges = _dim(draw, x), _numbers(draw, [draw.choice(SHORT)]).sort().values

    def places(x):
        return x.long().cumsum(dim).clamp_max(x.shape[dim] - 1)

    return draw.choice(
        [
            lambda x: x.gather(dim, places(x)),
            lambda x: _wide(x).scatter_add(dim, places(x), _wide(x)),
            lambda x: torch.bucketize(x.float(), edges),
            lambda x: F.embedding(x.long(), edges.repeat(8).view(8, -1)[:, :2]),
            lambda x: x.sort(dim=dim, stable=True).indices,
        ]
    )


def many(draw, x):
    others = [_numbers(draw, [1], x.dtype) for _ in range(draw.choice(COUNTS))]
    return draw.choice(
        [
            lambda x: sum(others, _wide(x)),
            lambda x: functools.reduce(torch.ne, others, x),
            lambda x: x.float() + torch.cat(others).float().cumsum(0).sum(),
            lambda x: sum(torch._foreach_mul(others, others[::-1]), _wide(x)),
        ]
    )


def product(draw, x):
    weight = _numbers(draw, [draw.choice(SHORT[:12]), x.shape[-1]]) - 2
    if x.shape[-2] < 70 and draw.random() < 0.5:
        return lambda x: x.float() @ x.float().flip(-1).mT
    return lambda x: F.linear(x.float(), weight)


def _window(draw, x):
    rank = x.dim() - 2
    kernel = [draw.choice([1, 2, 3, 3, 5][: 6 - rank]) for _ in range(rank)]
    stride = [draw.choice([1, 1, 2, 3]) for _ in range(rank)]
    return rank, kernel, stride, [draw.randint(0, size // 2) for size in kernel]


def convolve(draw, x):
    (rank, kernel, stride, padding), channels = _window(draw, x), x.shape[1]
    groups = draw.choice([1, channels, math.gcd(channels, 3 * 5 * 11 * 43)])
    filters, dilation = draw.choice([1, 1, 2, 3, 17][: 3 if groups > 9 else 5]), draw.randint(1, 2)
    if draw.random() < 0.2:
        weight = _numbers(draw, [channels, filters, *kernel]) - 2
        function = getattr(F, f"conv_transpose{rank}d")
        return lambda x: function(x.float(), weight, None, stride, padding, 0, groups, dilation)
    weight = _numbers(draw, [groups * filters, channels // groups, *kernel]) - 2
    function = getattr(F, f"conv{rank}d")
    return lambda x: function(x.float(), weight, None, stride, padding, dilation, groups)


def pool(draw, x):
    (rank, *window), ceil_mode = _window(draw, x), draw.random() < 0.3
    if draw.random() < 0.25:
        size = [draw.choice(SHORT[:7]) for _ in range(rank)]
        return lambda x: getattr(F, f"adaptive_max_pool{rank}d")(x.float(), size)
    return lambda x: getattr(F, f"max_pool{rank}d")(x.float(), *window, ceil_mode=ceil_mode)


def _target(draw, x):
    if draw.random() < 0.3:
        return {"size": [draw.choice(SHORT) for _ in x.shape[2:]]}
    return {"scale_factor": [draw.choice(FACTORS) for _ in x.shape[2:]]}


def resize(draw, x):
    options = {"mode": draw.choice(["nearest", "nearest", "nearest-exact"]), **_target(draw, x)}
    if x.dim() == 4 and draw.random() < 0.25:
        options["mode"] = draw.choice(["bilinear", "bicubic"])

        def resize_bytes(x):
            y = F.interpolate((x.byte() * 61).contiguous(), **options)
            if type(y) is torch.Tensor and y.shape[-1] == 1 and y.shape[1] > 4:
                raise ValueError("eager is wrong here: see docs/limits.md")
            return y

        return resize_bytes
    return lambda x: F.interpolate(x.float().contiguous(), **options)


def gradient(draw, x):
    step = draw.choice([convolve, pool, resize, product])(draw, x)

    def function(x):
        x = x.detach().float().requires_grad_()
        y = step(x)
        return torch.autograd.grad(y, x, y.detach().clamp(-2, 2))[0]

    return function


def statistic(draw, x):
    dims, dim = _dims(draw, x), _dim(draw, x)
    return draw.choice(
        [
            lambda x: x.mean(dims),
            lambda x: x.var(dims, correction=0),
            lambda x: x.norm(dim=dims),
            lambda x: x.softmax(dim) * x.shape[dim],
            lambda x: x.logsumexp(dim),
            lambda x: F.mse_loss(x, x.flip(dim)),
            lambda x: F.instance_norm(x, eps=0.1),
        ]
    )


def blend(draw, x):
    rank, *window = _window(draw, x)
    mode = draw.choice([["linear"], ["bilinear", "bicubic"], ["trilinear"]][rank - 1])
    options = {"mode": mode, "align_corners": draw.random() < 0.3, **_target(draw, x)}
    size, ceil_mode = [draw.choice(SHORT[:7]) for _ in range(rank)], draw.random() < 0.3
    return draw.choice(
        [
            *[lambda x: F.interpolate(x, **options)] * 2,
            lambda x: F.interpolate(x, size, mode="area"),
            lambda x: getattr(F, f"avg_pool{rank}d")(x, *window, ceil_mode),
        ]
    )


EXACT = [pointwise, move, reduce, reduce, pairs, index, many, product]
EXACT += [convolve, convolve, convolve, pool, resize, resize, gradient]
ROUNDING = [statistic, blend]


def _shape(draw, like, dims):
    """With new sizes in `dims`, of which one is sometimes long."""
    for tries in range(100):
        long = draw.choice(dims) if draw.random() < 0.35 else None
        sizes = SHORT if long is None else SHORT[: 5 + tries // 20]
        shape = [
            draw.choice(LONG if d == long else sizes) if d in dims else n
            for d, n in enumerate(like)
        ]
        if math.prod(shape) <= MOST_ELEMENTS:
            return shape
    return like


def program_of(seed):
    """The steps, whether the last one rounds, the dynamic dimensions, and each call's input."""
    draw = random.Random(seed)
    rank, dtype = draw.choice([1, 2, 2, 3, 3, 4, 4, 4, 4, 5]), draw.choice(DTYPES)
    shapes, dims = [_shape(draw, [1] * rank, range(rank))], []
    if draw.random() < 0.4:
        free = [d for d in range(rank) if d != 1 or rank == 2]  # a layer fixes the channels
        dims = sorted(set(draw.choices(free, k=2)))
        shapes[0] = [max(n, 5) if d in dims else n for d, n in enumerate(shapes[0])]
        shapes += [_shape(draw, shapes[0], dims) for _ in range(2)]
    inputs = tensors = [_numbers(draw, shape, dtype) for shape in shapes]
    steps, length, rounds = [], draw.randint(1, 3 - bool(dims)), draw.random() < 0.35
    for _ in range(200):
        is_last = len(steps) == length - 1
        kind = draw.choice(ROUNDING if is_last and rounds else EXACT)
        try:
            step = _step(kind, kind(draw, tensors[0]))
            if any(_size_of(step, x) > 8 * MOST_ELEMENTS for x in tensors):
                continue
            results = [step(x) for x in tensors]
        except (RuntimeError, IndexError, TypeError, ValueError, AttributeError):
            continue  # it does not suit these tensors
        if all(x.numel() and (x.dim() or is_last) for x in results):
            steps, tensors = [*steps, step], results
            if is_last:
                return steps, rounds, dims, inputs
    return steps, False, dims, inputs


def _size_of(step, x):
    """Found without the memory that it would take."""
    with FakeTensorMode(allow_non_fake_inputs=True) as mode, quiet_inference():
        return step(mode.from_tensor(x)).numel()


def _step(kind, function):
    def step(x, precision=torch.float32):
        return function(x.to(precision)) if kind in ROUNDING else _tamed(function(x))

    return step


def check_shapes(seed, device):
    """A dynamic program is called at three sizes, from three threads at once."""
    steps, rounds, dims, inputs = program_of(seed)
    tolerance = 2e-4 if rounds else 0

    def model(x, precision=torch.float32):
        return functools.reduce(lambda x, step: step(x, precision), steps, x)

    try:
        computation = explorer.trace(
            model, explorer.dynamic(inputs[0], *dims) if dims else inputs[0]
        )
    except explorer.ExplorerError as error:
        raise Refused(error) if "was marked dynamic" in str(error) else error from None
    program = computation.compile(device)
    with ThreadPoolExecutor(len(inputs)) as threads:
        calls = [threads.submit(program, x) for x in inputs]
    refusal = None
    for x, call in zip(inputs, calls, strict=True):
        if x is not inputs[0] and "was traced for sizes" in str(call.exception()):
            refusal = call.exception()
            continue
        expected = model(x)
        if rounds and not torch.allclose(call.result(), expected, tolerance, tolerance):
            expected = model(x, torch.float64).float()  # some of eager's own sums drift in f32
        assert_close(call.result(), expected, rtol=tolerance, atol=tolerance)
    if refusal:
        raise Refused(refusal)
