"""Stretches OpInfo's tidy samples to sizes that tiles, vectors and workgroups do not divide."""

import re

import torch
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, ReductionOpInfo, UnaryUfuncInfo
from torch.utils._pytree import tree_leaves, tree_map

import explorer

SIZES = (1, 7, 17, 33, 37, 65, 67, 129)
LONG = 65_537  # some drivers end a loop, or a launch, at 65,535
_MOST_ELEMENTS = 400_000
# A matrix would be nearly singular, and a tensor would grow into memory that holds anything.
_UNDEFINED_IF_STRETCHED = re.compile("singular|resize_")
_LINEAR_IN_MEMORY = (UnaryUfuncInfo, BinaryUfuncInfo, ReductionOpInfo)


def stretched(entry, call, draw):
    """A size that the call's first tensor has, and the call with another in its place; or None."""
    first = next(filter(_is_dense_float, tree_leaves(call)), None)
    if first is None or first.numel() < 2 or _UNDEFINED_IF_STRETCHED.search(entry.full_name):
        return None
    old = draw.choice([size for size in first.shape if size > 1])
    broadcasts = any(x.shape != first.shape for x in tree_leaves(call) if torch.is_tensor(x))
    is_long = isinstance(entry, _LINEAR_IN_MEMORY) and not broadcasts and draw.random() < 0.4
    for new in [LONG] * is_long + draw.sample(SIZES, len(SIZES)):
        counts = (
            x.numel() * (new / old) ** len(_dims(x, old))
            for x in filter(_is_dense_float, tree_leaves(call))
        )
        if new != old and max(counts) <= _MOST_ELEMENTS:
            call = tree_map(lambda x, new=new: _stretch(x, old, new), call)
            return old, tree_map(_untied, call) if "sort" in entry.full_name else call
    return None


def marked_dynamic(call, size):
    return tree_map(lambda x: explorer.dynamic(x, *d) if (d := _dims(x, size)) else x, call)


def _stretch(x, old, new):
    """Values are repeated, to stay in the op's domain, and shrunk a little, to break ties."""
    if not (dims := _dims(x, old)):
        return x
    for dim in dims:
        x = x.index_select(dim, torch.arange(new) % old)
    return x * torch.empty_like(x).uniform_(0.8, 1)


def _untied(x):
    """Shrinking leaves zeros equal, and an unstable sort promises no order among equals."""
    return x.where(x != 0, torch.rand_like(x)) if _is_dense_float(x) else x


def _dims(x, size):
    return [d for d, n in enumerate(x.shape) if n == size] if _is_dense_float(x) else []


def _is_dense_float(x):
    return torch.is_tensor(x) and x.layout == torch.strided and x.is_floating_point()
