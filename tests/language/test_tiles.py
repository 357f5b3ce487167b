"""Tiles, dtypes and memory, against PyTorch."""

import math

import torch

import explorer
from explorer import language as kl

SPECIAL = [0.0, -0.0, 1e-30, -1e-3, 0.5, -1.0, 1.0, 2.5, -7.0, 50.0, -100.0, 1e4]
SPECIAL += [math.inf, -math.inf, math.nan]
FUNCTIONS = "exp exp2 expm1 log log2 log1p sqrt rsqrt tanh erf sigmoid sin cos floor ceil"


def ran(kernel, device, *args):
    return explorer.trace(kernel, *args).compile(device, strict=True)(*args)


def test_math_functions_match_pytorch_at_special_values(device):
    def formulas(library, x):
        own = [getattr(library, name)(x) for name in FUNCTIONS.split()]
        powers = [x**2.5, x**-3, 2.0**x, x**x, x**0.5 * (x > 0)]
        return [*own, *powers, library.maximum(x, -x + 1), library.minimum(1 - x, x), x / 0.0]

    @explorer.kernel(reference=lambda x: torch.stack(formulas(torch, x)), workgroup=5)
    def apply(x, out):
        at = 3 * kl.thread_id(0)
        kl.store(out, (0, at), kl.stack(formulas(kl, kl.load(x, at, 3))))

    x = torch.tensor(SPECIAL)
    expected = torch.stack(formulas(torch, x))
    torch.testing.assert_close(
        ran(apply, device, x), expected, equal_nan=True, atol=2e-6, rtol=2e-5
    )


def test_tiles_move_broadcast_and_reduce_as_tensors_do(device):
    def formulas(a, b, stack):
        return (
            a @ b,
            (a.T * a[:, 0] - b[:, 1:2]).sum(0),
            stack([a.amax(1), a.amin(1), (a > 0).sum(1) * 1.0, a[:, 3:6].prod(1)]),
            a.reshape(19, 3)[2::5] @ b[4, :3] + a.sum(),
        )

    @explorer.kernel(reference=lambda a, b: formulas(a, b, torch.stack))
    def apply(a, b, w, x, y, z):
        results = formulas(kl.load(a, (0, 0), a.shape), kl.load(b, (0, 0), b.shape), kl.stack)
        for out, tile in zip((w, x, y, z), results, strict=True):
            out[...] = tile

    a, b = torch.randn(3, 19), torch.randn(19, 5)
    torch.testing.assert_close(ran(apply, device, a, b), formulas(a, b, torch.stack))


def test_a_tile_over_any_edge_is_filled_and_cut(device):
    def shifted(x):
        return torch.nn.functional.pad(x, (3, -3, 2, -2), value=-1.0), x.mT.contiguous()

    def grid(x):
        return len(x), kl.ceil_div(x.shape[1], 4), math.ceil(x.shape[2] / 20)

    @explorer.kernel(reference=shifted, grid=grid)
    def shift(x, out, transposed):
        image, row, column = kl.workgroup_id(0), 4 * kl.workgroup_id(1), 20 * kl.workgroup_id(2)
        kl.store(out, (image, row, column), kl.load(x, (image, row - 2, column - 3), (4, 20), -1))
        kl.store(transposed[image].T, (row, column), kl.load(x[image], (row, column), (4, 20)))

    program = explorer.trace(shift, explorer.dynamic(torch.randn(2, 9, 11), 1, 2)).compile(device)
    for x in (torch.randn(2, 5, 47), torch.randn(2, 8, 4)):
        torch.testing.assert_close(program(x), shifted(x), rtol=0, atol=0)


DTYPES = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
DTYPES += [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def test_every_dtype_converts_as_in_pytorch(device):
    def converted(floats, ints):
        stored = [floats.to(dtype) for dtype in DTYPES[6:]] + [ints.to(x) for x in DTYPES[:6]]
        return *stored, torch.stack([x.double() for x in stored])

    @explorer.kernel(reference=converted, grid=2)
    def convert(floats, ints, b, c, d, e, f, g, h, i, j, k, back):
        at = 4 * kl.workgroup_id(0)
        for n, out in enumerate((b, c, d, e, f, g, h, i, j, k)):
            tile = kl.load(floats if n < 4 else ints, at, 4)
            kl.store(out, at, tile)
            kl.store(back, (n, at), kl.cast(tile, out.dtype) + kl.load(out, at, 4) * 0.0)

    floats = torch.tensor([0.1, -1.00390625, 1.01171875, 300.7, 6e4, -1e-3, 1 / 3])
    ints = torch.tensor([0, -1, 200, -129, 70_000, 2**40 + 5, -(2**33)])
    found = ran(convert, device, floats, ints)
    torch.testing.assert_close(found, converted(floats, ints), rtol=0, atol=0)


def test_floats_beyond_an_ints_range_saturate(device):
    @explorer.kernel(reference=lambda x: x.int())
    def truncate(x, out):
        out[:] = x[:]

    x = torch.tensor([-2.9, 2.9, 1e20, -math.inf, math.nan])
    assert ran(truncate, device, x).tolist() == [-2, 2, 2**31 - 1, -(2**31), 0]


def test_threads_keep_their_own_values_across_barriers(device):
    def rotated(x, rounds):
        return x.roll(-3, 0) * 2 + x

    @explorer.kernel(reference=rotated, workgroup=(3, 2))
    def rotate(x, rounds, out):
        thread = kl.thread_id(0) + 3 * kl.thread_id(1)
        ring, own = kl.shared((6, 2)), kl.local(2)
        own[:] = tile = kl.load(x, (thread, 0), 2)
        done = 0
        while done < rounds.item():
            ring[thread] = tile
            kl.barrier()
            tile = kl.load(ring, ((thread + 1) % 6, 0), 2)
            if done < 100:
                kl.barrier()
                done += 1
        for n in range(2):
            out[thread, n] = tile[n] * 2 + own[n + thread - thread]

    x, rounds = torch.randn(6, 2), torch.tensor(3)
    torch.testing.assert_close(ran(rotate, device, x, rounds), rotated(x, rounds))
    for target in ("cuda", "hip", "metal") * (device == "vulkan"):
        assert len(explorer.trace(rotate, x, rounds).lower(target, strict=True).dispatches) == 1


def test_a_load_can_choose_between_two_tensors(device):
    @explorer.kernel(
        reference=lambda a, b: torch.where(a[:, :1] > 0, a, b), grid=lambda a, b: len(a)
    )
    def choose(a, b, out):
        row = kl.workgroup_id(0)
        out[row] = kl.load(kl.where(a[row, 0] > 0, a[row], b), 0, 5)

    a, b = torch.randn(9, 5), torch.randn(5)
    assert torch.equal(ran(choose, device, a, b), torch.where(a[:, :1] > 0, a, b))


def test_a_grid_may_exceed_the_devices_limit(device):
    @explorer.kernel(reference=lambda x: x + 1, grid=lambda x: (1, x.numel()))
    def increment(x, out):
        out[kl.workgroup_id(1)] += x[kl.workgroup_id(1)] + 1

    x = torch.randn(70_001)
    assert torch.equal(
        ran(lambda x: increment(increment(x)) + increment(-x), device, x), x + 1 + 1 + (1 - x)
    )
