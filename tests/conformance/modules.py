"""Runs PyTorch's database of modules through torch.compile, forward and backward, against eager.

Run it again after an interruption, and it goes on from where it was.
"""

import argparse
import collections
import copy
import importlib
import random
import re
import sys
import warnings

import sweeping
import torch
from oracle import watch_inputs
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_leaves, tree_map_only

import explorer

TOLERANCE = 1e-4
ENTRIES = {entry.name.removeprefix("nn."): entry for entry in module_db}
FAULTS = ("error", "wrong", "timeout", "memory", "crash")


def cases(device, samples):
    """Each is a device, a module's name, its mode and the number of one of its seeded samples."""
    return [
        f"{device} {name} {mode} {number}"
        for number in range(samples)
        for name, entry in ENTRIES.items()
        for mode in (("train", "eval") if entry.train_and_eval_differ else ("train",))
    ]


def sample_of(name, mode, number):
    """Samples whose inputs have elements come first."""
    entry = ENTRIES[name]
    torch.manual_seed(0)
    samples = entry.module_inputs_func(entry, "cpu", torch.float32, True, mode == "train")
    samples = [x for x in samples if x.forward_input]
    random.Random(f"{name} {mode}").shuffle(samples)
    samples.sort(key=lambda x: not all(y.numel() for y in tensors_in(x.forward_input.args)))
    return samples[number % len(samples)]


def tensors_in(nest):
    return [x for x in tree_leaves(nest) if torch.is_tensor(x)]


def step(module, forward, call):
    """Returns the results, the gradients and the module's state after a call and its backward."""
    args, kwargs = tree_map_only(
        torch.Tensor, lambda x: x.detach().clone().requires_grad_(x.requires_grad), call
    )
    torch.manual_seed(1)
    results = tensors_in(forward(*args, **kwargs))
    if ends := [x for x in results if x.requires_grad]:
        torch.autograd.backward(ends, [torch.randn(x.shape, dtype=x.dtype) for x in ends])
    given = [*tensors_in((args, kwargs)), *module.parameters()]
    return {"results": results, "gradients": [x.grad for x in given], "state": module.state_dict()}


def check(case):
    """Returns an outcome and its details. Odd samples are compiled for dynamic sizes."""
    device, name, mode, number = case.split()
    sample = sample_of(name, mode, int(number))
    made, call = sample.constructor_input, (sample.forward_input.args, sample.forward_input.kwargs)
    torch.compiler.reset()
    explorer.dynamo.reset()
    with warnings.catch_warnings(record=True) as caught, torch._dynamo.config.patch(allow_rnn=True):
        warnings.simplefilter("always")
        module = ENTRIES[name].module_cls(*made.args, **made.kwargs).float().train(mode == "train")
        if ENTRIES[name].is_lazy:
            module(*call[0], **call[1])
        twin = copy.deepcopy(module)
        expected = step(twin, twin, call)
        try:
            settings = {"dynamic": int(number) % 2 == 1, "options": {"device": device}}
            actual = step(module, torch.compile(module, backend="explorer", **settings), call)
        except Exception as error:
            return "error", f"{type(error).__name__}: {error}"[:300]
    try:
        torch.testing.assert_close(actual, expected, rtol=TOLERANCE, atol=TOLERANCE, equal_nan=True)
    except AssertionError as error:
        return "wrong", " ".join(str(error).split())
    metrics = explorer.dynamo.metrics()
    reasons = "; ".join(str(x.message) for x in caught if x.category is explorer.FallbackWarning)
    if metrics.fallbacks:
        return "eager" if "a whole graph" in metrics.fallbacks else "fallback", reasons
    return "compiled" if metrics.executions else "no graph", ""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--only", default="", help="a regular expression for the cases' names")
    parser.add_argument("--samples", type=int, default=2, help="for each module and mode")
    sweeping.add_arguments(parser)
    options = parser.parse_args()
    torch.set_num_threads(1)
    watch_inputs()
    importlib.import_module("explorer.dynamo")  # imports, once for all the forks
    torch.compile(torch.sin, backend="aot_eager")(torch.ones(1, requires_grad=True))
    chosen = [x for x in cases(options.device, options.samples) if re.search(options.only, x)]
    counts = collections.Counter()
    for case, result in sweeping.run(check, chosen, options):
        is_stopped = isinstance(result, sweeping.Stopped)
        outcome, details = (result.cause, result.details) if is_stopped else result
        counts[outcome] += 1
        if outcome != "compiled":
            print(f"{case}: {outcome}: {details}", flush=True)
    print(dict(counts))
    return any(counts[outcome] for outcome in FAULTS)


if __name__ == "__main__":
    sys.exit(main())
