"""Seeded random kernels, run by plain Python, by the simulator and by a device.

Floats are small multiples of a sixteenth, so all three must be equal exactly. Each thread has its
own elements of the results, and barriers surround each use of shared memory.
"""

import itertools
import linecache
import math
import random
import types

import numpy
import torch

import explorer
from explorer import language as kl

INTS = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool]
FLOATS = [torch.float32, torch.float32, torch.float16, torch.bfloat16, torch.float64]
NUMPY_FUNCTIONS = ("any", "all", "floor", "minimum", "maximum", "where", "arange")
SLOTS = 4

# <i> is an int, <f> a float, <b> a bool, <T> a tile of floats and <U> one of ints. In <.i> and the
# like, the dot asks for a leaf. <n> is a small positive number, and <row> and <col> are indices.
LEAVES = {
    "i": ["i0", "i1", "i2", "t", "g", "<n>", "(-<n>)", "int(k[<row>, <col>])", "x.shape[1]"],
    "f": ["f0", "f1", "f0", "x[<row>, <col>]", "<n>.25", "(-<n>.5)", "own[<.i> % 3]"],
    "b": ["(<.i> < <.i>)", "(<.f> >= <.f>)", "(t % 2 == 0)", "(<.i> != <.f>)", "flag"],
    "T": ["T0", "T1", "kl.load(x, (<.i> % 9 - 3, <.i> % 13 - 4), (R, C), <.f>)"],
    "U": ["U0", "(kl.load(k, (<.i> % 5 - 2, <.i> % 11 - 3), (R, C)) + 0)"],
}
FORMS = {
    "i": [
        *("(<i> + <i>)", "(<i> - <i>)", "(<.i> * <.i>)", "(-<i>)", "abs(<i>)", "(~<i>)"),
        *("(<i> // <n>)", "(<i> % -<n>)", "(<i> // (<.i> | 1))", "(<i> % (<.i> | 1))"),
        *("(<i> & <i>)", "(<i> ^ <i>)", "(<i> >> <.i> % 40)", "((<.i> << <.i> % 45) % 1009)"),
        *("(<.i> * 1000003 * 4099 // 7 % 1013)", "min(<i>, <i>)", "max(<i>, <i>, <n>)"),
        *("int(<f>)", "round(<f>)", "math.ceil(<f>)", "int(<b>)", "(<i> if <b> else <i>)"),
        *("int(kl.cast(<i>, <int dtype>))", "int(kl.cast(<f>, <int dtype>))", "kl.sum(<U>)"),
        *("kl.min(<U>)", "<U>[-1, 0]", "steps(<i> % 30)", "(<i> or <i>)"),
    ],
    "f": [
        *("(<f> + <f>)", "(<f> - <i>)", "(<.f> * <.f>)", "(<.i> / 4)", "(-<f>)", "abs(<f>)"),
        *("(<f> // 2)", "(<f> % -4.0)", "max(<f>, <f>)", "kl.minimum(<f>, <f>)", "float(<i>)"),
        *("(<f> if <b> else <f>)", "kl.cast(<f>, <float dtype>)", "kl.floor(<f>)", "<.f> ** 2"),
        *("kl.sum(<.T>)", "kl.max(<T>)", "<T>[0, -1]"),
    ],
    "b": [
        *("(<i> <= <i>)", "(<f> < <f>)", "(<b> and <b>)", "(<b> or <b>)", "(not <b>)"),
        *("(<i> < <i> < <i>)", "kl.any(<T> > <f>)", "kl.all(<U> != <i>)", "(<i> in (1, t, 5))"),
    ],
    "T": [
        *("(<T> + <T>)", "(<T> - <f>)", "(<.T> * <.T> + <T>)", "(<U> * 0.5)", "abs(<T>)"),
        *("kl.where(<T> > <U>, <T>, <f>)", "kl.maximum(<T>, <T>)", "<T>[::-1]", "<T>.T.T"),
        *("(<T> - kl.max(<T>, 1, True))", "(<T> + kl.sum(<.T>, 0))", "<T>.T.reshape(R, C)"),
        *("(<T> if <b> else <T>)", "kl.cast(<T>, <float dtype>)", "(<T> + <T>[:, :1])"),
        *("(<.T> @ (<.U>.T @ (<.U> % 2) % 3))", "kl.cat([<T>, <T>], 1)[:, 1 : C + 1]"),
        "(<T> + kl.load(x.T, (<.i> % 7 - 2, <.i> % 5 - 2), (R, C)))",
        "(<T> + kl.load(x[1:, ::2], (<.i> % 3, <.i> % 5 - 2), (R, C), 1.0))",
        "(<T> + kl.load(x, (<row>, <.i> % 9 - 4), (C,)))",
    ],
    "U": [
        *("(<U> + <U>)", "(<.U> * <.i>)", "(<U> // <n>)", "(<U> % (<.U> | 1))", "(<U> ^ <i>)"),
        *("(<U> + kl.arange(C))", "kl.where(<T> < <f>, <U>, <i>)", "(<U> >> <.U> % 7)"),
        *("(kl.cast(<T>, <int dtype>) + 0)", "(kl.cast(<U>, <int dtype>) + 0)", "<U>[:, ::-1]"),
    ],
}
STATEMENTS = [
    *(f"i{n} = <i> % 61 - 30" for n in range(3)),
    *(f"f{n} = kl.floor(<f> * 4) % 128 / 4 - 16" for n in range(2)),
    *(f"T{n} = kl.floor(<T> * 4) % 128 / 4 - 16" for n in range(2)),
    *("U0 = <U> % 61 - 30", "flag = <b>", "i0, i1 = i1, i0", "T0, T1 = T1, T0"),
    *("own[<.i> % 3] = <.f>", "scalars[g, t, <.i> % SLOTS] = <f>"),
]
SHARING = [
    ["cells[t] = <.f>", "kl.barrier()", "f1 = cells[<i> % THREADS]", "kl.barrier()"],
    [
        *("kl.store(rows, (t * R, 0), <.T>)", "kl.barrier()"),
        *("T1 = kl.load(rows, (<i> % (THREADS * R), <.i> % 3 - 1), (R, C))", "kl.barrier()"),
    ],
]
HEAD = """\
def steps(n):
    for count in range(9):
        if n <= 1:
            return count
        n = 3 * n + 1 if n % 2 else n // 2
    return -1

def kernel(x, k, scalars, ints, floats):
    t = kl.thread_id(0) + kl.thread_count(0) * kl.thread_id(1)
    g = kl.workgroup_id(0) + kl.workgroup_count(0) * kl.workgroup_id(1)
    own, cells, rows = kl.local(3), kl.shared(THREADS), kl.shared((THREADS * R, C), x.dtype)
    own[0], own[1], own[2] = 1.0, x[0, 0], 0.5 * t
    i0, i1, i2, f0, f1, flag = t, g - 2, 7, x[-1, -1], 0.25, k[0, 0] > 0
    T0, T1, U0 = kl.load(x, (g, t), (R, C)), kl.zeros(R, C), kl.load(k, (t, -1), (R, C)) + 0
    for slot in range(SLOTS):
        scalars[g, t, slot] = slot
"""
TAIL = """\
    scalars[g, t, 0] = i0 + 2 * i1 - i2 + int(flag)
    scalars[g, t, 1] = f0 - f1 + own[1] + own[2]
    kl.store(ints, (g * R - 1, t * C), U0 * 9)
    kl.store(floats, (g * R, t * C - 1), T0 + T1 * 3)
"""


class Writer:
    def __init__(self, draw, is_checked):
        self.draw, self.is_checked, self.counters = draw, is_checked, itertools.count()

    def filled(self, form, depth=2):
        pieces = form.replace(" < ", " \0 ").replace(" <= ", " \0= ").replace(" << ", " \0\0 ")
        first, *rest = pieces.split("<")
        holes = (piece.split(">", 1) for piece in rest)
        return (first + "".join(self.hole(x, depth) + y for x, y in holes)).replace("\0", "<")

    def hole(self, kind, depth):
        draw = self.draw
        if kind == "n":
            return str(draw.choice([1, 2, 3, 4, 5, 7, 8]))
        if kind.endswith("dtype"):
            return str(draw.choice(INTS if kind[0] == "i" else FLOATS[:-1]))
        if kind in ("row", "col"):
            size = f"x.shape[{int(kind == 'col')}]"
            index = f"{draw.choice(['i0', 'i1', 't', 'g'])} % {size}"
            return f"{index} - {size}" if self.is_checked and draw.random() < 0.3 else index
        is_leaf = kind[0] == "." or not depth or draw.random() < 0.2
        return self.filled(draw.choice((LEAVES if is_leaf else FORMS)[kind[-1]]), depth - 1)

    def block(self, depth, is_uniform, in_loop=False):
        """`is_uniform` says that all threads of a workgroup run it alike."""
        draw, lines = self.draw, []

        def inner(head, *options):
            lines.append(self.filled(head, 1))
            lines.extend(f"    {line}" for line in self.block(depth - 1, *options))

        for _ in range(draw.randint(1, 3) if depth < 2 else 7):
            kind, n = draw.randrange(14 if depth else 8), f"n{next(self.counters)}"
            if kind == 0 and is_uniform:
                lines += map(self.filled, draw.choice(SHARING))
            elif kind == 1 and in_loop:
                jump = draw.choice(["break", "continue"])
                lines += [self.filled("if <b>:", 1), f"    {jump}"]
            elif kind < 8:
                lines.append(self.filled(draw.choice(STATEMENTS)))
            elif kind < 10:
                is_alike = is_uniform and kind == 8
                inner("if g % 2 == 0:" if is_alike else "if <b>:", is_alike, in_loop)
                if draw.random() < 0.5:
                    inner("else:", is_alike, in_loop)
            elif kind == 10:
                inner(f"for {n} in range(g % 3 + <n> // 3):", is_uniform)
            elif kind < 13:
                bounds = ["<.i> % 4", "t, 9, <n>", "<.i> % 5, -2, -2", "0, <.i> % 7, i0 % 3 + 1"]
                inner(f"for {n} in range({draw.choice(bounds)}):", False, True)
                lines.append(f"    i2 = (i2 + {n}) % 29")
            else:
                lines.append(self.filled(f"{n} = <.i> % 4"))
                inner(f"while ({n} := {n} - 1) >= 0 and <b>:", False, True)
        return lines


def converted(value, dtype):
    """What a kernel's cast gives, in the widest type of its kind."""
    tensor = value if torch.is_tensor(value) else torch.tensor(numpy.array(value))
    if tensor.is_floating_point() and dtype in INTS[:-1]:
        tensor = tensor.clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    wide = torch.float64 if dtype in FLOATS else torch.bool if dtype == torch.bool else torch.int64
    return tensor.to(dtype).to(wide).numpy()[()]


def inside(array, at, shape):
    """Yields the position in the tile, and that in the array, of each element that is in both."""
    leading = len(at) - len(shape)
    for own in numpy.ndindex(shape):
        position = tuple(numpy.add(at[leading:], own))
        if all(0 <= n < size for n, size in zip(position, array.shape[leading:], strict=True)):
            yield own, (*at[:leading], *position)


def load(array, at, shape, fill=0):
    tile = numpy.full(shape, fill, array.dtype)
    for own, position in inside(array, at, shape):
        tile[own] = array[position]
    return tile


def store(array, at, tile):
    for own, position in inside(array, at, tile.shape):
        array[position] = tile[own]


def run_in_python(source, constants, grid, workgroup, inputs, results):
    """Each thread is a generator that yields at a barrier."""
    arrays = [converted(x.double() if x.dtype in FLOATS else x, x.dtype) for x in inputs]
    outputs = [numpy.zeros(x.shape, "i8" if n == 1 else "f8") for n, x in enumerate(results)]
    code = compile(source.replace("kl.barrier()", "yield") + "    yield\n", "plain", "exec")
    functions = {
        **{x: getattr(numpy, x) for x in NUMPY_FUNCTIONS},
        **{
            name: lambda x, axis=None, keep=False, name=name: getattr(x, name)(axis, keepdims=keep)
            for name in ("sum", "max", "min")
        },
        **{"load": load, "store": store, "cast": converted, "cat": numpy.concatenate},
        **{"zeros": lambda *shape: numpy.zeros(shape), "local": numpy.empty},
        **{"thread_count": workgroup.__getitem__, "workgroup_count": grid.__getitem__},
    }
    for group in numpy.ndindex(grid):
        shared, threads = {}, []
        for thread in numpy.ndindex(workgroup):
            plain = types.SimpleNamespace(
                **functions,
                shared=lambda shape, _=None, kept=shared: kept.setdefault(
                    shape, numpy.empty(shape)
                ),
                thread_id=thread.__getitem__,
                workgroup_id=group.__getitem__,
            )
            exec(code, names := {**constants, "kl": plain})
            threads.append(names["kernel"](*arrays, *outputs))
        for _ in zip(*threads, strict=True):
            pass
    pairs = zip(outputs, results, strict=True)
    return tuple(torch.tensor(converted(x, like.dtype)).to(like.dtype) for x, like in pairs)


def kernel_of(seed):
    """Returns a kernel, its source, its inputs, and what plain Python makes of them."""
    draw, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    grid = draw.choice([(1, 1), (3, 1), (2, 2)])
    workgroup = draw.choice([(1, 1), (2, 1), (5, 1), (8, 1), (3, 2), (33, 1)])
    groups, threads, is_checked = math.prod(grid), math.prod(workgroup), draw.random() < 0.7
    R, C = draw.choice([(1, 2), (2, 3), (3, 5), (1, 8), (2, 9), (1, 17)])
    shape = draw.randint(2, 7), draw.randint(2, 19)
    x = (torch.randint(-60, 60, shape, generator=generator) / 4).to(draw.choice(FLOATS))
    k = torch.randint(-30, 30, shape, generator=generator)
    k = (k if (dtype := draw.choice(INTS)).is_signed else k.clamp(min=0)).to(dtype)
    shapes = (groups, threads, SLOTS), *[(max(groups * R - 1, 1), threads * C - 1)] * 2
    dtypes = torch.float32, draw.choice(INTS), draw.choice(FLOATS + INTS)
    is_checked |= groups * R == 1  # no thread writes the row of ints

    def reference(x, k):
        return tuple(x.new_zeros(s, dtype=d) for s, d in zip(shapes, dtypes, strict=True))

    body = "".join(f"    {line}\n" for line in Writer(draw, is_checked).block(2, True))
    source, file = HEAD + body + TAIL, f"<random kernel {seed}>"
    constants = {"R": R, "C": C, "THREADS": threads, "SLOTS": SLOTS, "math": math, "torch": torch}
    linecache.cache[file] = len(source), None, source.splitlines(True), file
    exec(compile(source, file, "exec"), names := {**constants, "kl": kl})
    options = {"grid": grid, "workgroup": workgroup, "checked": is_checked}
    kernel = explorer.kernel(reference=reference, **options)(names["kernel"])
    expected = run_in_python(source, constants, grid, workgroup, (x, k), reference(x, k))
    return kernel, source, (x, k), expected


def check_simulated(seed):
    kernel, _, inputs, expected = kernel_of(seed)
    torch.testing.assert_close(kernel.simulate(*inputs).result, expected, rtol=0, atol=0)
    return kernel, inputs, expected


def check_kernel(seed, device):
    """A third have dynamic sizes."""
    kernel, (x, k), expected = check_simulated(seed)
    given = (x, k) if seed % 3 != 1 else [explorer.dynamic(each, M=0, N=1) for each in (x, k)]
    program = explorer.trace(kernel, *given).compile(device, strict=True)
    torch.testing.assert_close(program(x, k), expected, rtol=0, atol=0)
