"""Records one call of a model as a graph, and leaves everything as it was."""

from __future__ import annotations

import contextlib
import functools
import random
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy
import torch

from explorer import recursion
from explorer.errors import ExplorerError
from explorer.graph import Argument, Graph, Sizes, Value, resolve
from explorer.graph.sizes import Resizer
from explorer.recording import host, torch_private
from explorer.recording.expanded import unexpanded, with_unexpanded_inputs
from explorer.recording.ops.pending import Extraction, Pending, nodes_behind
from explorer.recording.provenance import Provenance
from explorer.recording.shapes.symbols import equal_symbols, fixed_symbol
from explorer.recording.state import Snapshot
from explorer.recording.state.iterators import Tapes
from explorer.recording.structure import Slot, by_path, unflatten
from explorer.recording.tracing import arguments, lazy_layers, refusals
from explorer.recording.tracing.arguments import Signature
from explorer.recording.tracing.call import TracedCall, active_tracer, split, tracing
from explorer.recording.tracing.input_names import input_names
from explorer.recording.tracing.module_arguments import ModuleArguments
from explorer.recording.tracing.origin import Origin
from explorer.recording.tracing.retracing import Retracer, Verdict, judge
from explorer.recording.tracing.stand_ins import StandIns
from explorer.recording.tracing.tracer import TracedInput, Tracer
from explorer.recording.tracing.updates import Updates


@dataclass(frozen=True, eq=False)
class ModelFile:
    """The ONNX file that a graph was recorded from."""

    name: str
    lines: tuple[str, ...]  # its text, whose lines the ops' sources name
    nodes: Mapping[int, str]  # each node's op, by its line
    declarations: Mapping[int, int]  # the line of each of the graph's inputs, by its position
    outputs: tuple[str, ...]
    # Takes the inputs by name. Returns the name of an independent runtime, and its outputs.
    reference: Callable[[Mapping[str, Any]], tuple[str, list[Any]]] | None = None


@dataclass(frozen=True, eq=False)
class Recording:
    """A graph, and all that is needed to call it as the model was called."""

    graph: Graph  # its outputs are the returned tensors, then the values written to inputs
    state: Mapping[Value, Any]  # data for the inputs that are not arguments
    signature: Signature = field(default_factory=Signature)
    result: Any = None  # a structure whose slots index `returned`
    returned: tuple[Any, ...] = ()  # each a graph output, or an expression in symbolic sizes
    writes: Mapping[int, int] = field(default_factory=dict)  # output position -> input position
    examples: Mapping[Any, int] = field(default_factory=dict)  # a size for each symbol
    single_use: str = ""  # why only one call can match eager; empty if all can
    updates: Updates | None = None  # of the caller's containers
    refusal: str = ""  # why not even one call can match eager; empty if one can
    origin: Origin | None = None
    module_arguments: Mapping[str, Mapping[Value, Argument]] = field(default_factory=dict)
    # The dim order in memory of each of `returned` that is not contiguous.
    orders: Mapping[int, tuple[int, ...]] = field(default_factory=dict)
    size_names: Mapping[tuple[int, int], str] = field(default_factory=dict)  # by input and axis
    trainable: Mapping[int, bool] = field(default_factory=dict)  # by each parameter's position
    file: ModelFile | None = None

    @functools.cached_property
    def is_meta(self) -> bool:
        return any(getattr(x, "is_meta", False) for x in self.state.values())

    def require_runnable(self, verb: str = "run") -> None:
        if self.refusal:
            raise ExplorerError(f"This program cannot be {verb}, because {self.refusal}.")

    def paths(self, root: str) -> dict[int, str]:
        """Returns the path of each of `returned`: in the result, named `root`, or an argument.
        The outputs of an ONNX file have their own names."""
        roots = [(root, self.result)]
        if self.file and len(self.file.outputs) > 1:
            parts = dict(by_path(self.result, ""))
            roots = [(name, parts[f"[{n}]"]) for n, name in enumerate(self.file.outputs)]
        elif self.file:
            roots = [(self.file.outputs[0], self.result)]
        leaves = (each for name, part in roots for each in by_path(part, name))
        in_result = {x.index: path for path, x in leaves if isinstance(x, Slot)}
        stored = self.updates.paths.items() if self.updates else ()
        return in_result | {index: path for index, path in stored if index not in in_result}

    def targets(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Mapping[str, Any] | None:
        """Returns the call's argument objects by path, or None if the program changes none."""
        if self.updates is None:
            return None
        return self.updates.targets(arguments.named(self.signature.positional, args, kwargs))

    def result_from(
        self,
        outputs: Sequence[Any],
        sizes: Sizes,
        as_tensor: Callable[[Any], Any] = lambda x: x,
        targets: Mapping[str, Any] | None = None,
    ) -> Any:
        """Builds the model's result from the graph's outputs, and updates the `targets`."""
        known = dict(zip(self.graph.outputs, outputs, strict=True))

        def made(index: int) -> Any:
            if type(x := self.returned[index]) is not Value:
                return resolve(x, sizes)
            return host.with_dim_order(as_tensor(known[x]), self.orders.get(index))

        if self.updates and targets is not None:
            used = (x for x in self.updates.leaves if isinstance(x, int))
            return self.updates.apply(targets, {x: made(x) for x in used})
        return unflatten(self.result, list(map(made, range(len(self.returned)))))


@recursion.with_headroom
def record(model: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Recording:
    """Traces one call. If the model raises, the error has the graph so far: `partial_recording`."""
    if not callable(model):
        raise ExplorerError(
            f"trace() takes a module or a function, then its inputs, and was given "
            f"a {type(model).__name__}. Write explorer.trace(model, x), not trace(model(x))."
        )
    if active_tracer() is not None:
        raise ExplorerError(
            "trace() was called by code that is being traced. Call the model itself."
        )
    model = torch_private.uncompiled(model)
    tracer = Tracer(Provenance(sys._getframe(), getattr(model, "__self__", model)))
    with contextlib.closing(tracer):
        trace = _Trace(tracer, model, args, kwargs)
        with trace.leaving_no_change():
            positional, keywords = split(trace.stand_ins.by_name, len(args))
            try:
                with refusals.explained(), trace.tapes.inserted(), tracing(tracer):
                    result = model(*positional, **keywords)
            except Exception as error:
                with contextlib.suppress(Exception):
                    partial = _with_weights_unexpanded(trace.recording(tracer.live_tensors()))
                    error.partial_recording = partial  # type: ignore[attr-defined]
                raise
            recording = trace.recording(result)
            _require_sizes_to_be_free(recording)
            return _with_equal_sizes_merged(_with_weights_unexpanded(trace.with_verdict(recording)))


class _Trace:
    def __init__(
        self, tracer: Tracer, model: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        self._tracer, self._model, self._positional = tracer, model, len(args)
        self._signature = Signature(arguments.positional_names(model), source=tracer.locate())
        self.stand_ins = StandIns(tracer, arguments.named(self._signature.positional, args, kwargs))
        roots = {
            "self" if hasattr(model, "__self__") else getattr(model, "__name__", "self"): model,
            **self.stand_ins.models,
            **{"random": random, "numpy.random": numpy.random},
        }
        tracer.snapshot = Snapshot(roots)
        if layers := lazy_layers.unfinished(tracer.snapshot):
            lazy_layers.initialize(layers, model, args, kwargs)
            tracer.snapshot = Snapshot(roots)
        self.tapes, self._module_arguments = Tapes(tracer.snapshot), ModuleArguments(tracer)

    @contextlib.contextmanager
    def leaving_no_change(self) -> Iterator[None]:
        try:
            with self._tracer.snapshot.restoring(), self.stand_ins.snapshot.restoring():
                yield
        finally:
            self.tapes.rewind()

    def recording(self, result: Any) -> Recording:
        tracer, stand_ins, signature = self._tracer, self.stand_ins, self._signature
        outcome = self._outcome = TracedCall.of(tracer, stand_ins, tracer.snapshot, result)
        writes = self._writes = self._final_values(outcome)
        tensors = [x for x in outcome.returned if isinstance(x, Pending)]
        outputs = [*tensors, *writes.values()]
        extraction = Extraction(
            nodes_behind(outputs, outcome.effects), (i.value for i in stand_ins.inputs)
        )
        targets = [extraction.value(written.value) for written in writes]
        graph = extraction.graph(outputs)
        names = input_names(tracer, self._model, stand_ins, outcome.changes, extraction)
        changed = list(outcome.updates.changed) if outcome.updates else []
        shared = stand_ins.shared(changed, tracer.snapshot) if changed or outcome.changes else None
        stand_ins.snapshot.restore()
        stand_ins.describe_to(signature, bool(changed), tracer.snapshot)
        written = [i for i, argument in enumerate(stand_ins.inputs) if argument in writes]
        signature.sharing = arguments.sharing([i.real for i in stand_ins.inputs], written)
        if tracer.depends_on_layout:
            signature.layouts = [arguments.layout_of(i.real) for i in stand_ins.inputs]
        signature.pinned = {n: i.real for n, i in enumerate(stand_ins.inputs) if i in tracer.pinned}
        symbols = tracer.symbols
        state = list(extraction.inputs.items())[len(stand_ins.inputs) :]
        captured = {i.value: i.real for i in tracer.inputs.values()}
        weights = {value: captured[pending] for pending, value in state if pending in captured}
        return Recording(
            replace(
                graph,
                names=names,
                weights=frozenset(weights),
                conditions=tuple(symbols.conditions.values()) if symbols else (),
            ),
            {value: pending.data for pending, value in state},
            signature,
            outcome.result,
            tuple(extraction.value(x) if isinstance(x, Pending) else x for x in outcome.returned),
            {len(tensors) + n: graph.inputs.index(target) for n, target in enumerate(targets)},
            dict(symbols.examples) if symbols else {},
            updates=outcome.updates,
            orders=outcome.orders,
            refusal=_SHARED.format(path=shared) if shared else "",
            module_arguments=self._module_arguments.by_path(extraction),
            size_names=stand_ins.size_names,
            trainable={
                position: weight.requires_grad
                for position, weight in enumerate(map(weights.get, graph.inputs))
                if isinstance(weight, torch.nn.Parameter)
            },
            origin=Origin(
                self._model,
                tuple(stand_ins.given),
                self._positional,
                tracer.snapshot,
                weights,
                frozenset(change.path for change in outcome.changes),
            ),
        )

    def _final_values(self, outcome: TracedCall) -> dict[TracedInput, Pending]:
        """Returns the last value of each input that was written in place or rebound."""
        tracer, final = self._tracer, dict(outcome.written)
        rebound = {id(x.old): x for x in outcome.changes if x.is_of_tensors}
        # A tensor that moves along a queue is read by no op until it has reached the front.
        while ready := [x for x in rebound.values() if tracer.input_for(x.old)]:
            for change in ready:
                del rebound[id(change.old)]
                found = tracer.input_for(change.old)
                if found and not found.is_argument:
                    with tracer.recording():
                        final[found] = tracer.value(tracer.own(change.new))
        return {
            x: new for x, new in final.items() if new is not x.value and new.type == x.value.type
        }

    def with_verdict(self, recording: Recording) -> Recording:
        """Returns the recording with `single_use` or `refusal` set, if later calls could differ."""
        if recording.refusal:
            return recording
        carried = {x: value for x, value in self._writes.items() if not x.is_argument}
        calls = Retracer(self._tracer, self._call, self.stand_ins, self._outcome, carried)
        verdict = judge(calls, self.tapes.paths_read())
        for found, value in self._outcome.written.items():
            if value.type != found.value.type and not verdict.refusal:
                verdict = Verdict(
                    f"it resizes a tensor of {found.value.type} to {value.type}. Return a new one"
                )
        return replace(recording, single_use=verdict.single_use, refusal=verdict.refusal)

    def _call(self, stand_ins: StandIns) -> Any:
        positional, keywords = split(stand_ins.by_name, self._positional)
        return self._model(*positional, **keywords)


_SHARED = (
    "a call changes {path}, which the model also reaches in another way. Pass it once, and use "
    "it only through that argument"
)


def _with_weights_unexpanded(recording: Recording) -> Recording:
    """Stores each broadcast weight at its unexpanded size, unless a call replaces it."""
    graph, origin = recording.graph, recording.origin
    small = {x: y for x, data in recording.state.items() if (y := unexpanded(data)) is not data}
    if not small or not origin:
        return recording
    written = {graph.inputs[target] for target in recording.writes.values()}
    shapes = {x: tuple(data.shape) for x, data in small.items() if x not in written}
    new = with_unexpanded_inputs(graph, shapes)
    twins = dict(zip(graph.inputs, new.inputs, strict=True))
    with torch_private.plain_eager():
        state = {
            twins[x]: host.as_contiguous(small[x] if x in shapes else data)
            for x, data in recording.state.items()
        }
    tensors = {twins[x]: unexpanded(y) if x in shapes else y for x, y in origin.tensors.items()}
    return replace(recording, graph=new, state=state, origin=replace(origin, tensors=tensors))


def _with_equal_sizes_merged(recording: Recording) -> Recording:
    """Gives one symbol to sizes that the model needs to be equal."""
    graph, signature = recording.graph, recording.signature
    given = {size for type in signature.types for size in type.shape}
    if not (merged := equal_symbols(graph.conditions, given)):
        return recording
    new = Resizer(lambda size: size.xreplace(merged))
    relations = {new.leaf(x.holds): x for x in graph.conditions}
    conditions = (replace(x, holds=holds) for holds, x in relations.items() if holds.free_symbols)
    assert recording.origin
    tensors = {new.leaf(x): tensor for x, tensor in recording.origin.tensors.items()}
    return replace(
        recording,
        graph=replace(new.graph(graph), conditions=tuple(conditions)),
        state={new.leaf(x): data for x, data in recording.state.items()},
        signature=replace(signature, types=list(map(new.type, signature.types))),
        returned=tuple(map(new.leaf, recording.returned)),
        examples={x: size for x, size in recording.examples.items() if x not in merged},
        origin=replace(recording.origin, tensors=tensors),
        module_arguments={
            path: {new.leaf(x): y._replace(type=new.type(y.type)) for x, y in passed.items()}
            for path, passed in recording.module_arguments.items()
        },
    )


def _require_sizes_to_be_free(recording: Recording) -> None:
    signature = recording.signature
    for condition in recording.graph.conditions:
        symbol = fixed_symbol(condition)
        for path, type in zip(signature.paths, signature.types, strict=True):
            if symbol in type.shape:
                raise ExplorerError(
                    f"Dimension {type.shape.index(symbol)} of {path} was marked dynamic, but "
                    f"this line works only for the size {recording.examples[symbol]}:\n"
                    f"{condition.source.excerpt()}\n"
                    "Use x.shape[dim] or -1 in place of a number, len() or int(), mark the "
                    "other inputs of that size too, or leave the dimension fixed."
                )
