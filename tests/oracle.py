"""Comparisons with eager PyTorch."""

import torch
from torch.utils._pytree import tree_map

import explorer


def copies(nest):
    return tree_map(lambda x: x.clone() if torch.is_tensor(x) else x, nest)


def to(device, nest):
    return tree_map(lambda x: x.to(device) if torch.is_tensor(x) else x, nest)


def assert_close(actual, expected, **tolerances):
    torch.testing.assert_close(actual, expected, equal_nan=True, **tolerances)


def assert_like_eager(function, *args, device="cpu", strict=True, **tolerances):
    """Compiles `function`, and checks its results and what it writes to its arguments."""
    program = explorer.trace(function, *args).compile(device, strict=strict)
    ours, eagers = copies(args), copies(args)
    torch.manual_seed(1)
    actual = program(*ours)
    torch.manual_seed(1)
    assert_close((actual, ours), (function(*eagers), eagers), **tolerances)
    return program
