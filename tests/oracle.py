"""Comparisons with eager PyTorch."""

import ctypes
import zlib

import torch
from torch.utils._pytree import tree_map

import explorer
from explorer.execution.run import Run


class OverwrittenInput(AssertionError):
    pass


def watch_inputs():
    """From now on, a compiled segment that writes into one of its inputs is an error.

    A result would show it only on a later call. Only the CPU, which shares memory, is watched.
    """
    run_compiled = Run._run_compiled

    def watched(run, segment):
        is_watched = run.executable.device.shares_memory
        graph = segment.graph
        inputs = [run.buffer(x) for x in graph.inputs if is_watched and x not in graph.donated]
        before = [_checksum(x) for x in inputs]
        run_compiled(run, segment)
        if before != [_checksum(x) for x in inputs]:
            raise OverwrittenInput("compiled code wrote into an input")

    Run._run_compiled = watched


def _checksum(buffer):
    tensor = buffer.to_host()
    return zlib.crc32((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr()))


def copies(nest):
    return tree_map(lambda x: x.clone() if torch.is_tensor(x) else x, nest)


def to(device, nest):
    return tree_map(lambda x: x.to(device) if torch.is_tensor(x) else x, nest)


def assert_close(actual, expected, **tolerances):
    torch.testing.assert_close(actual, expected, equal_nan=True, **tolerances)


def assert_like_eager(function, *args, device="cpu", strict=True, disable=(), **tolerances):
    """Compiles `function`, and checks its results and what it writes to its arguments."""
    program = explorer.trace(function, *args).compile(device, strict=strict, disable=disable)
    ours, eagers = copies(args), copies(args)
    torch.manual_seed(1)
    actual = program(*ours)
    torch.manual_seed(1)
    assert_close((actual, ours), (function(*eagers), eagers), **tolerances)
    return program
