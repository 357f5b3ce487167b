"""Compares the strides and dtypes that are recorded with eager's, over PyTorch's OpInfo database.

Later views, `as_strided` and a program's results all depend on them. Each sample is tried as it is
and with its tensors in other memory orders, small and large, with a dynamic size, and in autocast.
"""

import argparse
import collections
import random
import re
import sys
import warnings
from unittest import mock

import sweeping
import torch
from conformance import opinfo
from torch.utils._pytree import tree_leaves, tree_map

import explorer
from explorer.graph import resolve
from explorer.recording.geometry import plain_number
from explorer.recording.memo import Memo
from explorer.recording.ops import recorder
from explorer.recording.provenance import Provenance
from explorer.recording.shapes import eager_probe
from explorer.recording.tracing.arguments import as_tensor, is_array
from explorer.recording.tracing.call import tracing
from explorer.recording.tracing.tracer import Tracer

SAMPLES_PER_OP = 4
ORDERS = {
    "as given": None,
    "channels last": lambda rank: [0, *range(2, rank), 1],
    "reversed": lambda rank: list(range(rank))[::-1],
}


def laid_out(call, order):
    def reordered(x):
        if not torch.is_tensor(x) or x.layout != torch.strided or x.dim() < 2:
            return x
        return torch.empty_permuted(x.shape, order(x.dim()), dtype=x.dtype).copy_(x)

    return tree_map(reordered, call) if order else call


def strides_of(results, sizes=None):
    """A size of 1 may have any stride, and so may every size of an empty tensor."""

    def number(size):
        return resolve(plain_number(size), sizes or {})

    def strides(x):
        pairs = [(number(n), number(s)) for n, s in zip(x.shape, x.stride(), strict=True)]
        return [s for n, s in pairs if n > 1 and all(n for n, _ in pairs)]

    return [(strides(x), x.dtype) for x in tree_leaves(results) if torch.is_tensor(x)]


def recorded_strides(entry, call):
    """Under a bare tracer, since `trace` would not hand out the recorded tensors."""
    tracer = Tracer(Provenance())

    def stand_in(x):
        if not is_array(x):
            return x
        return tracer.argument(as_tensor(x), getattr(x, "dims", ())).stand_ins[0]

    call = tree_map(stand_in, call)
    with tracing(tracer):
        results = opinfo.Samples(entry)([call])
    return strides_of(results, tracer.examples)


def as_if_large(entry, call):
    """A large call is put to eager in miniature."""
    with (
        mock.patch.object(eager_probe, "_SMALL", 0),
        mock.patch.object(recorder, "_outcomes", Memo()),
    ):
        return recorded_strides(entry, call)


def with_dynamic_size(entry, call):
    first, *rest = call
    longest = first.shape.index(max(2, *first.shape))  # a size of 1 would be traced as 2
    return recorded_strides(entry, (explorer.dynamic(first, longest), *rest))


def _trials(calls):
    for call in calls:
        is_first = call is calls[0]
        for way in (recorded_strides, as_if_large, with_dynamic_size)[: 3 if is_first else 1]:
            yield from ((label, way, laid_out(call, order)) for label, order in ORDERS.items())
            if is_first:
                yield "autocast", way, call


def check(name):
    """Returns how many calls were compared, and a line for each that differs."""
    entry, count, differences = opinfo.ENTRIES[name], 0, []
    dtype = opinfo.DTYPES[opinfo.labels_of(name)[0]]
    with warnings.catch_warnings(action="ignore"):
        calls = opinfo.chosen_calls(entry, dtype, 30)
        random.Random(name).shuffle(calls)
        calls.sort(key=lambda call: -sum(n > 1 for n in getattr(call[0], "shape", ())))
        for label, way, call in _trials(calls[:SAMPLES_PER_OP]):
            try:
                with torch.autocast("cpu", enabled=label == "autocast"):
                    expected = strides_of(opinfo.Samples(entry)(opinfo.fresh([call])))
                    actual = way(entry, opinfo.fresh(call))
            except Exception:  # the other sweeps judge what is refused
                continue
            count += 1
            if actual != expected:
                what = f"{name} of {list(getattr(call[0], 'shape', ()))}, {label}, {way.__name__}"
                differences.append(f"{what}: {actual}, not {expected}")
    return count, differences


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression for the ops' names")
    sweeping.add_arguments(parser)
    options, counts = parser.parse_args(), collections.Counter()
    torch.set_num_threads(1)
    explorer.trace(torch.sin, explorer.dynamic(torch.ones(2), 0))  # imports, once for all forks
    names = [name for name in opinfo.ENTRIES if re.search(options.only, name)]
    for name, result in sweeping.run(check, names, options):
        is_stopped = isinstance(result, sweeping.Stopped)
        count, differences = (0, [f"{name}: {result}"]) if is_stopped else result
        counts.update({"ops": 1, "calls": count, "differ": len(differences)})
        for line in differences:
            print(line, flush=True)
    print(dict(counts))
    return bool(counts["differ"])


if __name__ == "__main__":
    sys.exit(main())
