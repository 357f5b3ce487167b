"""Random layers that reach the library's kernels at awkward sizes, for sweeps and tests."""

import contextlib
import functools
import math
from typing import NamedTuple
from unittest import mock

import torch
from torch import nn
from torch.nn import functional

import explorer
from explorer.lowering.library import (
    attention,
    concatenation,
    convolutions,
    embedding,
    matmuls,
    norms,
    tiles,
    training,
)
from explorer.lowering.library.call import LibraryCall
from explorer.recording.ops import recurrent

ACTIVATIONS = [
    *(nn.ReLU(), nn.ReLU6(), nn.GELU(), nn.GELU("tanh"), nn.SiLU(), nn.Hardswish(), nn.Tanh()),
    *(nn.Hardsigmoid(), nn.Sigmoid(), nn.LeakyReLU(0.3), nn.Softplus(), nn.Identity()),
    *(nn.ELU(), nn.Mish(), nn.Softsign(), lambda x: -(x**3) / 9),
]


@contextlib.contextmanager
def every_size_is_large():
    with (
        mock.patch.multiple(convolutions, LARGE_CONVOLUTION=1, WINOGRAD_PATCHES=1),
        mock.patch.multiple(convolutions, WINOGRAD_CHANNELS=1, LIVE_WINOGRAD_PATCHES=1),
        mock.patch.multiple(concatenation, LARGE=1),
        mock.patch.multiple(embedding, LARGE=1),
        mock.patch.multiple(recurrent, FEWEST_UNITS=1, FEWEST_STEPS=1),
        mock.patch.multiple(matmuls, LARGE_MATRIX=1, WORTH_PACKING=1),
        mock.patch.multiple(matmuls, LARGE_MATMUL=1, LARGE_BATCH=1),
        mock.patch.multiple(training, _FEWEST_PIXELS=7, _PIXELS_IN_PANEL=11, _WEIGHTS_IN_BLOCK=48),
        mock.patch.multiple(attention, WIDE=1),
        mock.patch.multiple(norms, WIDTHS=range(2, 8193), LARGE=1),
        mock.patch.multiple(tiles, _LEAST_WORK=1, STACK_BYTES=24 * 1024),
    ):
        yield


def library_ops(program):
    ops = (op for segment in program.plan.compiled for op in segment.graph.all_ops)
    return [op for op in ops if isinstance(op.target, LibraryCall)]


class Layers(NamedTuple):
    model: object
    inputs: object  # makes them, for a value of the size that may be dynamic
    dims: tuple  # of each input, that have that size
    is_dynamic: bool
    tolerance: float = 3e-4

    def checked(self, device):
        given = self.inputs(13)
        if self.is_dynamic:
            pairs = zip(given, self.dims, strict=True)
            given = [explorer.dynamic(x, *dims) if dims else x for x, dims in pairs]
        program = explorer.trace(self.model, *given).compile(device, strict=True)
        for size in (13, 9, 101) if self.is_dynamic else (13,):
            given = self.inputs(size)
            close = {"rtol": self.tolerance, "atol": self.tolerance, "equal_nan": True}
            torch.testing.assert_close(program(*given), self.model(*given), **close)
        return program


def _norm(rank, channels):
    norm = [nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d][rank - 1](channels)
    for each in (norm.weight, norm.bias, norm.running_mean):
        each.data.normal_()
    norm.running_var.uniform_(0.5, 2)
    return norm.eval()


def _convolution(draw):
    rank, groups = draw.choice([1, 2, 2, 2, 3]), draw.choice([1, 1, 2, 3])

    def each(low, high):
        return [draw.randint(low, high) for _ in range(rank)]

    channels, filters = groups * draw.randint(1, 9), groups * draw.randint(8, 41)
    Conv = [nn.Conv1d, nn.Conv2d, nn.Conv3d][rank - 1]
    first = Conv(channels, filters, each(1, 3), each(1, 2), each(0, 2), each(1, 2), groups)
    depthwise = Conv(filters, filters, 3, 1, 2, 2, filters, bias=draw.random() < 0.5)
    norms, (a, b) = [_norm(rank, filters), _norm(rank, 2 * filters)], draw.sample(ACTIVATIONS, 2)
    pools = [nn.MaxPool2d(3, 2, 1), nn.AvgPool2d(3, each(1, 2), 1), nn.MaxPool2d(2, 1, 1, (1, 2))]
    pool, dim = draw.choice(pools) if rank == 2 else nn.Identity(), draw.choice([0, 2])

    def model(x):
        x = a(norms[0](first(x)))
        return pool(norms[1](torch.cat([b(depthwise(x) + x), x], 1)))

    shape = [draw.randint(1, 2), channels, *each(5, 12)]

    def inputs(size):
        return [torch.randn([size if d == dim else n for d, n in enumerate(shape)])]

    return Layers(model, inputs, ([dim],), draw.random() < 0.4)


def _transposed(draw):
    groups, stride = draw.choice([1, 2]), (draw.randint(2, 3), draw.randint(1, 2))
    size, padding = (draw.randint(1, 5), draw.randint(2, 4)), (0, draw.randint(0, 1))
    extra, filters = (draw.randrange(stride[0]), 0), groups * draw.randint(4, 9)
    layer = nn.ConvTranspose2d(groups * 3, filters, size, stride, padding, extra, groups)

    def model(x, weight):
        with torch.enable_grad():
            y = layer(x).detach().requires_grad_()
            z = functional.conv2d(y, weight, None, stride, (1, 0), 1, groups)
            return y.detach(), torch.autograd.grad(z.sin().sum(), y)[0]

    def inputs(size):
        return torch.randn(size, groups * 3, 5, 7), torch.randn(4, filters // groups, 3, 2)

    return Layers(model, inputs, ([0], []), draw.random() < 0.4)


def _linear(draw):
    depth, width, rows = draw.randint(16, 70), draw.randint(16, 150), draw.randint(1, 4)
    dtype = draw.choice([torch.float32, torch.float32, torch.bfloat16])
    up, gate = (nn.Linear(depth, width, draw.random() < 0.7, dtype=dtype) for _ in range(2))
    norm, activation = nn.LayerNorm(depth, dtype=dtype), draw.choice(ACTIVATIONS)
    down = torch.randint(-127, 128, (width, depth), dtype=torch.int8)
    scales = (torch.rand(depth) / 127 / math.sqrt(width)).to(dtype)
    norm.weight.data.normal_()

    def block(x):
        return norm(x + (activation(gate(x)) * up(x)) @ down.to(dtype) * scales)

    def model(x, live):
        return block(x), block(x[0, :rows]), x @ live.mT

    def inputs(size):
        return torch.randn(2, size, depth, dtype=dtype), torch.randn(37, depth, dtype=dtype)

    tolerance = 3e-4 if dtype == torch.float32 else 0.1
    return Layers(model, inputs, ([1], []), draw.random() < 0.5, tolerance)


def _attention(draw):
    shared, group, width = draw.randint(1, 3), draw.randint(1, 2), draw.choice([5, 8, 19, 64])
    keys, batch, heads = draw.choice([1, 7, 97, 200]), draw.randint(1, 2), shared * group
    projections = [nn.Linear(20, n * width) for n in (heads, shared, shared)]
    mask_shape = draw.choice([(batch, 1, 1, keys), (1, heads, -1, keys), (-1, keys), (-1, 1)])
    whole = nn.MultiheadAttention(heads * 4, heads, batch_first=draw.random() < 0.5).eval()

    def model(x, k, v, noise):
        q, *own = (each(x).unflatten(2, (-1, width)).transpose(1, 2) for each in projections)
        attend = functional.scaled_dot_product_attention
        mask = noise[:, : mask_shape[-1]] if -1 in mask_shape else k[:, :1, None, :, 0]
        mask = mask.expand(1, heads, -1, -1) if len(mask_shape) == 4 and mask.dim() == 2 else mask
        y = x[..., :4].repeat(1, 1, heads)
        return (
            attend(q, *own, is_causal=True, enable_gqa=True).transpose(1, 2).flatten(2),
            attend(q, k, v, mask > 0 if width % 2 else mask, scale=0.3, enable_gqa=True),
            attend(q[:, :, 3:4], k, v, enable_gqa=True),
            attend(q[:, :, 3:5], k, v, is_causal=True, enable_gqa=True),
            whole(y, y, y, need_weights=False)[0],
        )

    def inputs(size):
        k, v = torch.randn(2, batch, shared, keys, width)
        return torch.randn(batch, size, 20), k.clone(), v.clone(), torch.randn(size, keys)

    return Layers(model, inputs, ([1], [], [], [0]), draw.random() < 0.5)


def _winograd(draw):
    channels, filters, a = draw.randint(1, 40), draw.randint(1, 70), draw.choice(ACTIVATIONS)
    first = nn.Conv2d(channels, filters, 3, padding=(draw.randint(0, 2), draw.randint(0, 2)))
    second, dim = nn.Conv2d(filters, filters, 3, padding=1, bias=False), draw.choice([0, 2, 3])
    shape = [draw.randint(1, 2), channels, draw.randint(3, 9), draw.randint(3, 9)]

    def inputs(size):
        return [torch.randn([size if d == dim else n for d, n in enumerate(shape)])]

    return Layers(lambda x: a(second(y := first(x)) + y), inputs, ([dim],), draw.random() < 0.4)


def _live(draw):
    """The weights are arguments, as under torch.compile."""

    def pair(low, high):
        return draw.randint(low, high), draw.randint(low, high)

    groups, channels, filters = draw.choice([1, 1, 2, 3]), draw.randint(1, 45), draw.randint(1, 70)
    size, options = pair(1, 4), (pair(1, 3), pair(0, 2), pair(1, 2), groups)
    batch, depth, columns = draw.randint(1, 3), draw.randint(2, 300), draw.randint(4, 90)
    activation = draw.choice(ACTIVATIONS)

    def model(image, weight, a, b):
        y = activation(functional.conv2d(image, weight, None, *options))
        other_a, other_b = a.mT.contiguous() * 2, b.mT.contiguous() * 2
        return y, a @ b, activation(a[0] @ other_b[0].T + b[0, 0]), other_a.mT @ other_b.mT

    def inputs(rows):
        return (
            torch.randn(2, groups * channels, rows, 11),
            torch.randn(groups * filters, channels, *size) / math.sqrt(channels * math.prod(size)),
            torch.randn(batch, rows, depth),
            torch.randn(batch, depth, columns) / math.sqrt(depth),
        )

    return Layers(model, inputs, ([2], [], [1], []), draw.random() < 0.4)


def _rows(draw):
    columns, start = draw.choice([2, 7, 64, 100, 333, 1030]), draw.randint(0, 4)
    rms, layer = nn.RMSNorm(columns), nn.LayerNorm(columns, bias=draw.random() < 0.5)
    rms.weight.data.normal_()

    def model(x, flat):
        view = flat[start : start + 3 * columns].view(3, columns)  # IREE does not copy it
        joined = torch.cat([flat[:start], layer(view).flatten()])
        return rms(x) + x, x.softmax(-1), x.mT.softmax(-1), x.sum(-1), x.amax(-1), x.mean(2), joined

    def inputs(size):
        return torch.randn(2, size, columns) + 1, torch.randn(3 * columns + 4)

    return Layers(model, inputs, ([1], []), draw.random() < 0.4)


def _dense_block(draw):
    step, count, dim = draw.choice([4, 8, 16]), draw.randint(2, 7), draw.choice([0, 2])
    widths = [step * draw.randint(1, 3) for _ in range(count)]
    layers = [nn.Conv2d(3, width, 1) for width in widths]
    norm, activation = _norm(2, sum(widths)), draw.choice(ACTIVATIONS)

    def model(x):
        parts = [layer(x) for layer in layers]
        return activation(norm(torch.cat(parts, 1))), torch.cat([*parts[:-1], parts[0]], 1)

    def inputs(size):
        return [torch.randn([size if d == dim else n for d, n in enumerate((2, 3, 5, 3))])]

    return Layers(model, inputs, ([dim],), draw.random() < 0.4)


def _gradients(draw):
    """Of convolutions and of a batch norm in training, whose running statistics are results too."""
    rank, channels, filters = draw.choice([1, 2, 2, 2, 3]), draw.randint(1, 21), draw.randint(2, 70)

    def each(low, high):
        return [draw.randint(low, high) for _ in range(rank)]

    convolve, is_affine = getattr(functional, f"conv{rank}d"), draw.random() < 0.7
    first = each(1, draw.choice([1, 3])), each(0, 2), each(1, draw.choice([1, 1, 2]))
    sizes, image, second = (each(1, 3), each(1, 3)), each(5, 8), (each(1, 2), 1, 1, filters)

    def model(x, weight, depthwise, row):
        with torch.enable_grad():
            given = [y.detach().requires_grad_() for y in (x, weight, depthwise, row, row, row)]
            x, weight, depthwise, bias, *affine = given
            mean, variance = row.clone(), row.abs()
            y = convolve(x, weight, None, *first)
            y = functional.batch_norm(y, mean, variance, *affine[: 2 * is_affine], training=True)
            y = convolve(y.tanh(), depthwise, bias, *second)
            loss = y.sin().sum() / 30
            return mean, variance, torch.autograd.grad(loss, given[: 4 + 2 * is_affine])

    def inputs(size):
        return (
            torch.randn(size, channels, *image) + 3,
            torch.randn(filters, channels, *sizes[0]),
            torch.randn(filters, 1, *sizes[1]) / 3,
            torch.randn(filters),
        )

    return Layers(model, inputs, ([0], [], [], []), draw.random() < 0.4, 2e-3)


def _differentiated(function):
    """Returns a model that gives the function's result, and its gradient for each float input."""

    def model(*inputs):
        with torch.enable_grad():
            given = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
            y = function(*given)
            wanted = [x for x in given if x.requires_grad]
            return y.detach(), torch.autograd.grad(y.sin().sum() / 30, wanted)

    return model


def _pooled_gradients(draw):
    """Of Winograd's convolution with live weights, and of a max pool whose inputs have ties."""
    channels, filters, padding = draw.randint(1, 40), draw.randint(1, 70), draw.randint(0, 2)
    size, stride = (
        (draw.randint(2, 4), draw.randint(2, 3)),
        (draw.randint(1, 3), draw.randint(1, 2)),
    )
    options = size, stride, draw.randint(0, 1), (1, draw.randint(1, 2)), draw.random() < 0.3
    image = draw.randint(7, 10), draw.randint(7, 10)

    def function(x, weight):
        y = functional.conv2d(x, weight, padding=padding)
        return functional.max_pool2d(y.relu(), *options) / 8

    def inputs(batch):
        """Whole numbers, so that no rounding error decides which is the maximum."""
        shapes = (batch, channels, *image), (filters, channels, 3, 3)
        return [torch.randint(-2, 3, shape).float() for shape in shapes]

    return Layers(_differentiated(function), inputs, ([0], []), draw.random() < 0.4, 1e-3)


def _transformer_gradients(draw):
    shared, group, width = draw.randint(1, 3), draw.randint(1, 2), draw.choice([5, 8, 20, 64])
    heads, words, is_causal = shared * group, draw.randint(3, 50), draw.random() < 0.5
    columns, is_affine = (heads + 2 * shared) * width, draw.random() < 0.7
    padding, keys = draw.choice([None, 1]), draw.choice([1, 7, 120])

    def function(ids, table, weight, memory, is_seen):
        x = functional.embedding(ids, table, padding)
        x = x + functional.layer_norm(x, (columns,), weight if is_affine else None) * weight
        parts = x.split([heads * width, shared * width, shared * width], 2)
        q, k, v = (each.unflatten(2, (-1, width)).transpose(1, 2) for each in parts)
        attend = functools.partial(functional.scaled_dot_product_attention, enable_gqa=True)
        y = attend(q, k, v, is_causal=is_causal)
        return attend(y, memory, memory.cos(), is_seen, scale=0.2)

    def inputs(size):
        return (
            *(torch.randint(words, (2, size)), torch.randn(words, columns), torch.rand(columns)),
            *(torch.randn(2, shared, keys, width), torch.rand(2, 1, size, keys) < 0.7),
        )

    return Layers(_differentiated(function), inputs, ([1], [], [], [], [2]), draw.random() < 0.4)


def _written_attention(draw):
    """With rotary embeddings, a cache that grows, and masks that hide whole rows."""
    heads, width, cached = draw.randint(1, 3), draw.choice([6, 8, 40, 64]), draw.choice([1, 4, 99])
    fill = draw.choice([-math.inf, -1e4, torch.finfo().min])
    steps = [
        lambda scores, hidden, bias: scores / 3,
        lambda scores, hidden, bias: scores.masked_fill(hidden, fill),
        lambda scores, hidden, bias: bias + scores,
        lambda scores, hidden, bias: torch.where(~hidden[0], scores, torch.full((), -3.0)),
    ]
    steps = [x for x in steps if draw.random() < 0.7]

    def model(x, angles, cache, noise):
        q, k, v = x.unflatten(2, (3, heads, width)).permute(2, 0, 3, 1, 4)
        turned = (torch.cat([-y[..., width // 2 :], y[..., : width // 2]], -1) for y in (q, k))
        q, k = (y * angles.cos() + angles.sin() * z for y, z in zip((q, k), turned, strict=True))
        scores, hidden = q @ cache.mT, noise > 0
        for step in steps:
            scores = step(scores, hidden, noise[:1, :, :1])
        flat = (q[0] @ k[0].mT * 0.1).softmax(2) @ v[0]
        one = (q[:, :, :1] @ cache.mT).masked_fill(hidden[:, :, :1], fill).softmax(-1) @ cache
        return scores.softmax(-1) @ cache[..., 1:], flat, one, torch.cat([cache, k], 2)

    def inputs(size):
        x, angles = torch.randn(2, size, 3 * heads * width), torch.randn(size, width)
        return x, angles, torch.randn(2, heads, cached, width), torch.randn(2, 1, size, cached)

    return Layers(model, inputs, ([1], [0], [], [2]), draw.random() < 0.4)


def _recurrent(draw):
    Layer, units = draw.choice([nn.LSTM, nn.GRU]), draw.choice([3, 16, 37, 70, 430])
    options = {name: draw.random() < 0.6 for name in ("bias", "batch_first", "bidirectional")}
    layer, steps = Layer(5, units, draw.randint(1, 2), **options).eval(), draw.randint(1, 5)
    states, axis = layer.num_layers * (1 + layer.bidirectional), 1 - layer.batch_first

    def model(x, state):
        return layer(x, (state, state.sin()) if Layer is nn.LSTM else state), layer(x[:1, :1])

    def inputs(size):
        x = torch.randn((steps, size, 5) if axis else (size, steps, 5))
        return x, torch.randn(states, size, units)

    return Layers(model, inputs, ([axis], [1]), draw.random() < 0.4)


def _narrow(draw):
    """In bf16 and int8, with constant and with live weights."""
    depth, columns, groups = 4 * draw.randint(1, 30), draw.randint(4, 150), draw.randint(1, 2)
    linear = nn.Linear(depth, columns, dtype=torch.bfloat16)
    layer = nn.Conv2d(depth * groups, 6 * groups, 3, padding=1, groups=groups, dtype=torch.bfloat16)
    matrix = torch.randint(-128, 128, (columns, depth), dtype=torch.int8)

    def model(x, live, image, levels):
        exact = torch._int_mm(levels, matrix.T) - torch._int_mm(levels, matrix.T + levels[0, 0])
        return linear(x).relu(), x @ live, layer(image), exact % 7

    def inputs(size):
        shapes = (size, depth), (depth, columns), (2, depth * groups, size, 3)
        levels = torch.randint(-128, 128, (size, depth), dtype=torch.int8)
        return *(torch.randn(shape).bfloat16() for shape in shapes), levels

    return Layers(model, inputs, ([0], [], [2], [0]), draw.random() < 0.4, 0.02)


KINDS = {
    "winograd": _winograd,
    "live": _live,
    "rows": _rows,
    "convolution": _convolution,
    "transposed": _transposed,
    "linear": _linear,
    "attention": _attention,
    "dense block": _dense_block,
    "gradients": _gradients,
    "pooled gradients": _pooled_gradients,
    "transformer gradients": _transformer_gradients,
    "written attention": _written_attention,
    "recurrent": _recurrent,
    "narrow": _narrow,
}


def random_layers(draw, kind):
    torch.manual_seed(draw.getrandbits(32))
    return KINDS[kind](draw)
