"""How the library's kernels divide their work.

One source serves both kinds of device. On a CPU a workgroup has one thread, whose tiles are
vectors, and it takes a run of tasks. On a GPU it has many threads, and takes one task.
"""

from collections.abc import Callable
from typing import Any

from explorer import language as kl


def workgroup(*inputs: Any, threads: tuple[int, int]) -> tuple[int, int]:
    """The `workgroup=` of a kernel that has the parameter `threads`."""
    return threads


def grid_for(tasks: Any, threads: tuple[int, int], workgroups: int) -> Any:
    """Returns the grid for `parallel_for`. `workgroups` is the number that a CPU gets."""
    return workgroups if threads == (1, 1) else tasks


def is_gpu() -> bool:
    return kl.thread_count(0) * kl.thread_count(1) > 1


def parallel_for(tasks: Any) -> Any:
    """Returns this workgroup's share of `range(tasks)`."""
    own, count = kl.workgroup_id(0), kl.workgroup_count(0)
    return (own,) if is_gpu() else range(own * tasks // count, (own + 1) * tasks // count)


def thread_for(tasks: Any) -> Any:
    """Returns this thread's share of `range(tasks)`. Adjacent threads get adjacent tasks."""
    own = kl.workgroup_id(0) * kl.thread_count(0) + kl.thread_id(0)
    return range(own, min(own + 1, tasks)) if is_gpu() else parallel_for(tasks)


def all_reduce(combine: Callable[..., Any], tile: Any, axis: int = 0) -> Any:
    """Combines the 1-d tiles of all threads along an axis, and gives each thread the result.

    It goes through shared memory, so it assumes no size of subgroup.
    """
    count, own, size = kl.thread_count(axis), kl.thread_id(axis), len(tile)
    if count == 1:
        return tile
    shared = kl.shared((size, kl.thread_count(1), kl.thread_count(0)))  # a bank for each thread
    slots = shared.permute(1 + axis, 2 - axis, 0)[kl.thread_id(1 - axis)]
    kl.store(slots, (own, 0), tile)
    for half in [count >> n for n in range(1, count.bit_length()) if count >> n >= 8]:
        kl.barrier()
        if own < half:
            tile = combine(tile, kl.load(slots, (own + half, 0), size))
            kl.store(slots, (own, 0), tile)
    kl.barrier()
    tile = kl.load(slots, (0, 0), size)
    for other in tuple(range(1, min(count, 8))):
        tile = combine(tile, kl.load(slots, (other, 0), size))
    kl.barrier()  # the next call may be in the same loop
    return tile


def copy_transposed(target: kl.Tensor, source: kl.Tensor, at: Any, shape: Any, lanes: int) -> None:
    """Sets target[j, i] to source[at[0] + i, at[1] + j] over a shape, which is rounded up to
    squares of `lanes`. Those are transposed in registers. Beyond the source's edge it reads 0."""
    for i in range(0, shape[0], lanes):
        for j in range(0, shape[1], lanes):
            kl.store(target, (j, i), kl.load(source, (at[0] + i, at[1] + j), (lanes, lanes)).T)
