"""If, Loop and Scan. Each is resolved while recording if it can be, and otherwise becomes a branch
or a loop of the graph. Those need fixed types, so one whose shapes change runs on the host."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sympy
import torch

from explorer.errors import ExplorerError
from explorer.graph import resolve
from explorer.recording.geometry import plain_number
from explorer.recording.host import as_nested
from explorer.recording.onnx import sizes, values
from explorer.recording.onnx.evaluator import ResultType
from explorer.recording.onnx.fallbacks import NeedsHost
from explorer.recording.onnx.nodes import OnnxNode
from explorer.recording.onnx.ops import loops
from explorer.recording.onnx.values import Constant, RunTimeValue, as_tensor
from explorer.recording.tracing.higher_order import record_higher_order
from explorer.recording.tracing.tracer import Tracer

Run = Callable[..., list[Any]]  # takes a subgraph's attribute name and its inputs
_MAX_WITH_SEQUENCES = 4096  # iterations. A loop that carries a sequence can only be unrolled.
_CHANGING = "the shapes in its subgraphs depend on the data"


@contextlib.contextmanager
def attempt(tracer: Tracer, is_trial: bool = False) -> Iterator[None]:
    """Ends quietly if what is inside cannot be recorded, and forgets the checks that it made. A
    trial, which only asks for types, always forgets them."""
    effects = list(tracer.effects)
    conditions = dict(tracer.symbols.conditions) if tracer.symbols else {}
    try:
        yield
        if not is_trial:
            return
    except sizes.NeedsOtherExamples as need:
        if not need.is_fixed:  # a subgraph that may never run must not fix the model's sizes
            raise
    except (ExplorerError, NeedsHost, RunTimeValue):
        pass
    tracer.effects = effects
    if tracer.symbols:
        tracer.symbols.conditions = conditions


def _tensors(found: Sequence[Any]) -> Any:
    return as_nested(list(found), as_tensor)


def _truth(value: Any) -> bool:
    if not isinstance(value, Constant):
        raise RunTimeValue
    return bool(value.elements[0])


def _trial(tracer: Tracer, run: Run, *call: Any) -> list[ResultType] | None:
    """Returns the types of a subgraph's results, or None if it cannot be recorded."""
    known = set(tracer.examples)

    def outer(size: Any) -> Any:
        return size if sympy.sympify(size).free_symbols <= known else None

    with attempt(tracer, is_trial=True):
        results = run(*call)
        if any(x is None or isinstance(x, list) for x in results):
            return None
        return [ResultType([outer(plain_number(n)) for n in x.shape], x.dtype) for x in results]
    return None


def _merged(a: ResultType, b: ResultType) -> ResultType:
    if a.shape is None or b.shape is None or len(a.shape) != len(b.shape):
        return ResultType(None, a.dtype)
    return ResultType(
        [x if x == y else None for x, y in zip(a.shape, b.shape, strict=True)], a.dtype
    )


def _if(tracer: Tracer | None, node: OnnxNode, run: Run, condition: Any) -> list[Any]:
    names = "then_branch", "else_branch"
    if tracer is None or isinstance(condition, Constant):
        return run(names[not _truth(condition)])
    with attempt(tracer):
        branches = [lambda name=name: _tensors(run(name)) for name in names]
        op = torch.ops.higher_order.cond
        return record_higher_order(tracer, op, as_tensor(condition), *branches, ())
    first, second = (_trial(tracer, run, name) for name in names)
    types = list(map(_merged, first, second)) if first and second else None
    if isinstance(condition, values.Symbolic) and not (
        types and all(x.shape is not None for x in types)
    ):
        holds = resolve(relation := condition.elements[0], tracer.examples)
        sizes.assume(relation if holds else sympy.Not(relation), "")
        return run(names[not holds])
    raise NeedsHost(_CHANGING, types)


def _loop(
    tracer: Tracer | None, node: OnnxNode, run: Run, trips: Any = None, go: Any = None, *state: Any
) -> list[Any]:
    go = values.known([True], [], torch.bool) if go is None else go
    if tracer is None:
        return _unrolled(node, run, trips, go, state, itertools.count())
    has_sequences = any(x is None or isinstance(x, list) for x in state)
    most = _MAX_WITH_SEQUENCES if has_sequences else loops.MAX_UNROLLED
    if (isinstance(trips, Constant) and trips.elements[0] <= most) or has_sequences:
        with attempt(tracer):
            return _unrolled(node, run, trips, go, state, iter(range(most + 1)))
    if has_sequences:
        raise NeedsHost(_CHANGING)
    with attempt(tracer):
        record = _as_scan if any(node.outputs[len(state) :]) else _as_while_loop
        return record(run, trips, go, _tensors(state))
    found = _trial(tracer, run, "body", sizes.number(0), as_tensor(go), *_tensors(state))
    raise NeedsHost("its shapes or its number of iterations depend on the data", found and [
        *map(_merged, map(_type_of, state), found[1:]),
        *(ResultType([None, *(x.shape or ())], x.dtype) for x in found[1 + len(state) :]),
    ])  # fmt: skip


def _type_of(value: Any) -> ResultType:
    return ResultType(list(map(plain_number, value.shape)), value.dtype)


def _unrolled(
    node: OnnxNode, run: Run, trips: Any, go: Any, state: Sequence[Any], numbers: Iterator[int]
) -> list[Any]:
    if trips is not None and not isinstance(trips, Constant):
        raise RunTimeValue
    count, rows = len(state), list[list[Any]]()
    for n in numbers:
        if (trips is not None and n >= trips.elements[0]) or not _truth(go):
            break
        go, *results = run("body", values.known([n], [], torch.int64), go, *state)
        state = results[:count]
        rows.append(results[count:])
    else:
        raise RunTimeValue
    if not rows and any(node.outputs[count:]):  # only the body can tell the shapes of no rows
        examples = run("body", values.known([0], [], torch.int64), go, *state)[1 + count :]
        return [*state, *(torch.zeros(0, *x.shape, dtype=x.dtype) for x in examples)]
    return [*state, *(torch.stack(_tensors(column)) for column in zip(*rows, strict=True))]


def _as_while_loop(run: Run, trips: Any, go: Any, state: loops.Tensors) -> list[Any]:
    end = None if trips is None else as_tensor(trips).reshape(())

    def iteration(n: torch.Tensor, go: torch.Tensor, *state: torch.Tensor) -> loops.Tensors:
        go, *results = _tensors(run("body", n, go, *state))
        return n + 1, go.reshape(()), *results[: len(state)]

    start = [sizes.number(0), as_tensor(go).reshape(()), *state]
    results = loops.while_loop(
        lambda n, go, *_: go if end is None else go & (n < end), iteration, start
    )
    return list(results[2:])


def _as_scan(run: Run, trips: Any, go: Any, state: loops.Tensors) -> list[Any]:
    """Records a Loop with stacked outputs as a scan, which needs its trip count beforehand."""

    def step(n: torch.Tensor, state: loops.Tensors, _: Any) -> tuple[Any, Any]:
        goes_on, *results = run("body", n, go, *state)
        if not (_truth(go) and _truth(goes_on)):
            raise RunTimeValue
        return _tensors(results[: len(state)]), _tensors(results[len(state) :])

    finals, stacked = loops.scan(step, state, [], torch.sym_max(values.numbers_in(trips)[0], 0))
    return [*finals, *stacked]


def _scan(tracer: Tracer | None, node: OnnxNode, run: Run, *inputs: Any) -> list[Any]:
    options = node.attributes
    count = len(inputs) - options["num_scan_inputs"]

    def settings(side: str) -> Iterator[tuple[int, int]]:
        lists = (
            options.get(f"scan_{side}_{x}") or itertools.repeat(0) for x in ("axes", "directions")
        )
        return zip(*lists, strict=False)

    def step(_: Any, state: loops.Tensors, slices: loops.Tensors) -> tuple[Any, Any]:
        results = _tensors(run("body", *state, *slices))
        return results[:count], results[count:]

    def scanned(state: loops.Tensors, sequences: loops.Tensors) -> list[Any]:
        pairs = zip(sequences, settings("input"), strict=False)
        sequences = [(x.flip(axis) if back else x).movedim(axis, 0) for x, (axis, back) in pairs]
        length = sequences[0].shape[0]
        finals, stacked = loops.scan(
            step, state, [sizes.with_size(x, 0, length) for x in sequences], length
        )
        pairs = zip(stacked, settings("output"), strict=False)
        return [
            *finals,
            *((x.flip(0) if back else x).movedim(0, axis) for x, (axis, back) in pairs),
        ]

    if node.opset < 9:  # which has lengths first, and a batch axis on every tensor
        lengths, *batches = _tensors(inputs)
        if (
            lengths is not None
            or "directions" in options
            or not isinstance(batches[0].shape[0], int)
        ):
            raise ExplorerError("This Scan of opset 8 is not supported. Export with a later opset.")
        count -= 1
        rows = [
            scanned(x[:count], x[count:]) for x in zip(*(x.unbind() for x in batches), strict=True)
        ]
        return [torch.stack(column) for column in zip(*rows, strict=True)]
    with attempt(tracer) if tracer else contextlib.nullcontext():
        return scanned(_tensors(inputs[:count]), _tensors(inputs[count:]))
    raise NeedsHost(_CHANGING)


CONTROL_FLOW: dict[str, Callable[..., list[Any]]] = {"If": _if, "Loop": _loop, "Scan": _scan}
