"""Checks that `trace` and the lazy device refuse the calls that eager refuses, and no others.

The calls are OpInfo's error inputs, and its samples with a dtype, a size or a number changed.
"""

import argparse
import collections
import random
import re
import sys
import warnings

import sweeping
import torch
from conformance import opinfo
from torch.utils._pytree import tree_flatten, tree_map, tree_unflatten

import explorer
from explorer import lazy

DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.complex64]
DTYPES += [torch.int64, torch.int32, torch.uint8, torch.uint16, torch.bool]
FAULTS = ("accepted", "refused wrongly", "stopped")
# Eager reads or writes out of bounds where these are given sizes that do not fit.
UNCHECKED_SIZES = re.compile(r"lu_unpack|.*batch_norm_|native_batch|_segment|.*scaled_dot_product")
# Eager takes some calls of these that we refuse, with an error that says why.
STRICTER = {
    "addbmm": "in place, eager resizes its first argument",
    "bernoulli": "eager takes complex and uint16 probabilities, and casts to any out=",
    "cumsum": "in place, eager sums bools as bools",
    "nansum": "eager sums in the dtype of out=",
    "normal": "eager draws in the dtype of out=",
    "linspace": "the sample names the CPU, and out= is lazy",
    "linspace.tensor_overload": "the same",
    "tensor_split": "as for any device, the indices must stay on the CPU",
}


def calls_of(entry):
    """Yields a description, a function and a call."""
    if entry.error_inputs_func:
        for number, error in enumerate(entry.error_inputs("cpu")):
            sample = error.sample_input
            yield f"error input {number}", entry.op, (sample.input, sample.args, sample.kwargs)
    draw = random.Random(entry.full_name)
    dtype = opinfo.DTYPES[opinfo.labels_of(entry.full_name)[0]]
    for call in opinfo.chosen_calls(entry, dtype, 2):
        for what, changed in _changes(
            call, dtype, draw, not UNCHECKED_SIZES.match(entry.full_name)
        ):
            yield what, entry.op, changed
            if entry.inplace_variant and draw.random() < 0.5:
                yield f"{what}, in place", entry.inplace_variant, changed
            if entry.supports_out and draw.random() < 0.1:
                out = torch.empty(0, dtype=draw.choice(DTYPES))
                yield (
                    f"{what}, into {out.dtype}",
                    entry.op,
                    (*changed[:2], changed[2] | {"out": out}),
                )


def _changes(call, dtype, draw, may_resize):
    leaves, structure = tree_flatten(call)
    tensors = [i for i, x in enumerate(leaves) if torch.is_tensor(x)][:4]
    numbers = [i for i, x in enumerate(leaves) if type(x) in (int, float)][:4]

    def replacing(i, leaf):
        return tree_unflatten([*leaves[:i], leaf, *leaves[i + 1 :]], structure)

    for other in DTYPES:
        cast = [x.to(other) if getattr(x, "dtype", None) == dtype else x for x in leaves]
        yield f"all as {other}", tree_unflatten(cast, structure)
    for i in tensors:
        x = leaves[i]
        for other in draw.sample(DTYPES, 4) if len(tensors) > 1 else ():
            yield f"leaf {i} as {other}", replacing(i, x.to(other))
        if x.layout != torch.strided or not may_resize:
            continue
        yield f"leaf {i} with one more dimension", replacing(i, torch.stack([x, x]))
        if x.dim() and x.numel():
            dim = draw.randrange(x.dim())
            yield f"leaf {i} without dimension {dim}", replacing(i, x.select(dim, 0).clone())
            yield f"leaf {i} longer along {dim}", replacing(i, torch.cat([x, x], dim))
            yield f"leaf {i} empty along {dim}", replacing(i, x.narrow(dim, 0, 0).clone())
    for i in numbers if may_resize else ():
        for number in map(type(leaves[i]), (0, -3, 11)):
            yield f"leaf {i} = {number}", replacing(i, number)


def _error_of(action):
    try:
        action()
    except Exception as error:
        return f"{type(error).__name__}: {' '.join(str(error).split())}"[:160]
    return None


def _copy(call, device="cpu"):
    """Tensors that share memory still do."""
    copies = {}

    def copy(x):
        if not torch.is_tensor(x) or x.layout != torch.strided:
            return x
        whole = x.new_empty(0).set_(x.untyped_storage())
        whole = copies.setdefault((whole.data_ptr(), x.dtype), whole.to(device, copy=True))
        return whole.as_strided(x.shape, x.stride(), x.storage_offset())

    return tree_map(copy, call)


def outcomes_of(function, call):
    """How each way of recording does. What only the values can tell may wait for the run."""

    def model(call):
        first, args, kwargs = call
        return function(first, *args, **kwargs)

    def traced():
        computation = explorer.trace(model, _copy(call))
        return lambda: computation.compile("cpu")(_copy(call))

    def on_lazy():
        kept = model(_copy(call, "lazy"))
        return lambda: (kept, lazy.mark_step())

    eagers = _error_of(lambda: model(_copy(call)))
    for way in (traced, on_lazy):
        runs = []
        if error := _error_of(lambda way=way, runs=runs: runs.append(way())):
            is_right = eagers or error.startswith("ExplorerError")
            yield way.__name__, "refused" if is_right else "refused wrongly", error
        elif not eagers:
            yield way.__name__, "recorded", ""
        else:
            yield way.__name__, "refused late" if _error_of(runs[0]) else "accepted", eagers
        if way is on_lazy:
            lazy.backend._recorder.effects.clear()


def check(name):
    """The number of each outcome, and a line for each that needs a look."""
    counts, lines = collections.Counter(), []
    with warnings.catch_warnings(action="ignore"):
        for what, function, call in list(calls_of(opinfo.ENTRIES[name])):
            for way, outcome, details in outcomes_of(function, call):
                outcome = (
                    "refused" if outcome == "refused wrongly" and name in STRICTER else outcome
                )
                if (name, way) == ("norm.nuc", "on_lazy"):
                    continue  # PyTorch's own Python takes another path on this device
                counts[outcome] += 1
                if outcome not in ("refused", "recorded"):
                    lines.append(f"{outcome}: {name}, {what}, {way}: {details}")
    return counts, lines


def _check_on_a_worker(name):
    lazy.initialize("cpu")
    try:
        return check(name)
    finally:
        lazy.shutdown()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression for the ops' names")
    sweeping.add_arguments(parser)
    options = parser.parse_args()
    torch.set_num_threads(1)
    counts = collections.Counter()
    names = [name for name in opinfo.ENTRIES if re.search(options.only, name)]
    for name, result in sweeping.run(_check_on_a_worker, names, options):
        if isinstance(result, sweeping.Stopped):
            result = {"stopped": 1}, [f"stopped: {name}: {result.details}"]
        counts.update(result[0])
        print(*result[1], sep="\n", end="\n" * bool(result[1]), flush=True)
    print(dict(counts))
    return any(counts[outcome] for outcome in FAULTS)


if __name__ == "__main__":
    sys.exit(main())
