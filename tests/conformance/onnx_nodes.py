"""Runs ONNX's own node tests, each of which is one op with its expected outputs.

    python tests/conformance/onnx_nodes.py [--only REGEX] [--table docs/conformance.md]

`--device eager` runs the recorded graphs in eager PyTorch, which checks the converters quickly.
PyTorch's own GELU then misses the tolerance of some GeGLU tests.
"""

import argparse
import collections
import functools
import importlib.metadata
import re
import sys
import traceback
import warnings
from pathlib import Path

import numpy
import onnx
import sweeping
import torch

import explorer
from explorer.execution.interpreter import evaluate, require_conditions
from explorer.recording.onnx import tensors
from explorer.recording.onnx.nodes import walk

OUTCOMES = ("compiled", "fallback", "refused", "error", "wrong", "timeout", "memory", "crash")
HEADING = "## ONNX's node tests"
# These tests hold one draw of NumPy's generator, so only the values that may occur are checked.
_DRAWS = re.compile("test_bernoulli")


@functools.cache
def cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return {case.name: case for case in collect_testcases()}


def check(case):
    """Takes a device and a test's name. Returns one of `OUTCOMES`, and the details."""
    device, name = case.split()
    test = cases()[name]
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            computation = explorer.open_onnx(test.model)
            run, on_host = (
                _eager(computation) if device == "eager" else _compiled(computation, device)
            )
            for inputs, expected in test.data_sets:
                actual = run(*map(_as_tensor, inputs))
                actual = actual if isinstance(actual, tuple) else (actual,)
                if problem := _difference(list(actual), list(expected), test):
                    return "wrong", problem
    except explorer.ExplorerError as error:
        named = [word for word in _names_in(test.model) if word in str(error).partition("\n")[0]]
        is_refusal = type(error) is explorer.ExplorerError and named
        return ("refused", _cause(str(error), named)) if is_refusal else ("error", str(error))
    except Exception:
        return "error", traceback.format_exc()
    return ("fallback", ", ".join(on_host)) if on_host else ("compiled", "")


def _compiled(computation, device):
    program = computation.compile(device)
    return program, sorted(program.fallbacks)


def _eager(computation):
    recording, graph = computation.recording, computation.graph

    def run(*inputs):
        given, sizes = recording.signature.match(inputs, {})
        found = dict(zip(graph.inputs, given, strict=False)) | dict(recording.state)
        evaluate(graph.ops, found, sizes)
        require_conditions(graph.conditions, sizes)
        return recording.result_from([found[x] for x in graph.outputs], sizes)

    return run, sorted({op.name for op in graph.all_ops if op.name.startswith("onnx.")})


def _as_tensor(value):
    if isinstance(value, list):
        return list(map(_as_tensor, value))
    is_proto = isinstance(value, onnx.TensorProto)
    return tensors.from_proto(value) if is_proto else tensors.from_numpy(value)


def _difference(actual, expected, test):
    if isinstance(expected, list):
        if len(actual) != len(expected):
            return f"{len(actual)} values, not {len(expected)}"
        return next(
            filter(None, (_difference(*x, test) for x in zip(actual, expected, strict=True))), ""
        )
    expected = _as_tensor(expected)
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return f"{actual.dtype}{list(actual.shape)}, not {expected.dtype}{list(expected.shape)}"
    if _DRAWS.match(test.name):
        return "" if set(actual.tolist()) <= {0, 1} else "it draws other values than 0 and 1"
    a, b = map(tensors.to_numpy, (actual, expected))
    try:
        if not expected.is_floating_point():
            numpy.testing.assert_array_equal(a, b)
        else:  # ONNX's own runner allows this much for bfloat16
            rtol = max(test.rtol, 2**-6) if expected.dtype == torch.bfloat16 else test.rtol
            numpy.testing.assert_allclose(a.astype("d"), b.astype("d"), rtol, test.atol)
    except AssertionError as error:
        return " ".join(str(error).split())[:400]
    return ""


def _names_in(model):
    """Returns the types and the ops that a refusal may name."""
    types = [x.lower() for x in onnx.TensorProto.DataType.keys()]  # noqa: SIM118 (it is no dict)
    return [*types, "sequence", "optional", *(x.op_type for x in walk(model.graph.node))]


def _cause(message, named):
    found = re.search(r"type (\w+)", message)
    return found[1] if found and found[1] in named else named[-1]


def table(results, device):
    counts = collections.Counter(outcome for outcome, _ in results.values())
    total, right = len(results), counts["compiled"] + counts["fallback"]

    def listed(outcome):
        found = (
            x for own, details in results.values() if own == outcome for x in details.split(", ")
        )
        return ", ".join(f"`{x}` ({n})" for x, n in sorted(collections.Counter(found).items()))

    shares = [f"{count / total:.1%}" for count in (right, counts["compiled"])]
    row = [device, total, *(counts[x] for x in OUTCOMES), *shares]
    return f"""{HEADING}

`make onnx-conformance` writes this section. It runs every node test of onnx \
{importlib.metadata.version("onnx")} through `open_onnx`, and compares with the test's own outputs \
at its own tolerance. The Bernoulli tests hold one random draw, so only their shapes and possible \
values are checked. A test is *compiled* if no op ran on the host, and *refused* if an error names \
the op or the type. Many tests pass axes or shapes as inputs, which needs the host; real files \
have constants there.

| Device | Total | {" | ".join(x.title() for x in OUTCOMES)} | Share right | Share compiled |
|---|{"--:|" * (len(row) - 1)}
| {" | ".join(map(str, row))} |

On the host: {listed("fallback")}.

Refused: {listed("refused")}.
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--only", default="", help="a regular expression for the tests' names")
    parser.add_argument("--table", type=Path, help="the page that gets the tally")
    sweeping.add_arguments(parser)
    options = parser.parse_args()
    torch.set_num_threads(1)
    chosen = [f"{options.device} {name}" for name in cases() if re.search(options.only, name)]
    results = {}
    for case, result in sweeping.run(check, chosen, options):
        is_stopped = isinstance(result, sweeping.Stopped)
        results[case] = outcome, details = (result.cause, result.details) if is_stopped else result
        if outcome not in OUTCOMES[:3]:
            print(f"{case}: {outcome}: {details}", flush=True)
    print(text := table(results, options.device))
    if options.table and not options.only:
        page = options.table.read_text("utf-8").partition(HEADING)[0]
        options.table.write_text(f"{page.rstrip()}\n\n{text}", "utf-8")
    return any(outcome not in OUTCOMES[:3] for outcome, _ in results.values())


if __name__ == "__main__":
    sys.exit(main())
