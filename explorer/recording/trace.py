"""Records one call of a model as a graph, and leaves everything as it was."""

from __future__ import annotations

import contextlib
import inspect
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from explorer.errors import ExplorerError
from explorer.graph import Graph, Sizes, Value, resolve
from explorer.graph.names import dotted, join_path, unique
from explorer.recording import arguments, torch_private
from explorer.recording.arguments import Dynamic, Signature
from explorer.recording.geometry import SYMBOLIC_NUMBERS, plain_number
from explorer.recording.interception import Interception
from explorer.recording.pending import Extraction, Pending, nodes_behind
from explorer.recording.provenance import Provenance
from explorer.recording.recorder import Capturing
from explorer.recording.structure import Slot, by_path, put_together, take_apart
from explorer.recording.symbols import fixed_symbol
from explorer.recording.tensor import storage_of
from explorer.recording.tracer import Input, Tracer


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
    single_use: str = ""  # why a second call would differ from eager's second call

    def result_from(
        self, outputs: Sequence[Any], sizes: Sizes, as_tensor: Callable[[Any], Any] = lambda x: x
    ) -> Any:
        """What the model returns, given the graph's outputs."""
        known = dict(zip(self.graph.outputs, outputs, strict=True))
        returned = [
            as_tensor(known[x]) if type(x) is Value else resolve(x, sizes) for x in self.returned
        ]
        return put_together(self.result, returned)


class _Thread(threading.local):
    tracer: Tracer | None = None


_thread = _Thread()


def active_tracer() -> Tracer | None:
    return _thread.tracer


def record(model: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Recording:
    """If the model raises, its exception has the graph so far as `partial_recording`."""
    if not callable(model):
        raise ExplorerError(
            f"trace() takes a module or a function, then its inputs, and was given "
            f"a {type(model).__name__}. Write explorer.trace(model, x), not trace(model(x))."
        )
    if _thread.tracer is not None:
        raise ExplorerError(
            "trace() was called by code that is being traced. Call the model itself."
        )
    tracer = Tracer(Provenance(sys._getframe(), getattr(model, "__self__", model)))
    call = _Call(tracer, model, args, kwargs)
    with tracer.snapshot.kept(model), contextlib.closing(tracer):
        try:
            with tracer.seeds.watching(), _tracing(tracer):
                result = model(*call.args, **call.kwargs)
        except Exception as error:
            with contextlib.suppress(Exception):
                error.partial_recording = call.finish(tracer.live_tensors())  # type: ignore[attr-defined]
            raise
        recording = call.finish(result)
    call.require_sizes_to_be_free(recording)
    return recording


@contextlib.contextmanager
def _tracing(tracer: Tracer) -> Iterator[None]:
    _thread.tracer = tracer
    try:
        with Capturing(tracer), Interception(tracer):
            yield
    finally:
        _thread.tracer = None
        torch.clear_autocast_cache()  # it would hand this trace's casts to later code


class _Call:
    """The traced call: its stand-in arguments before it, and its recording after it."""

    def __init__(
        self, tracer: Tracer, model: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        self.tracer, self.model = tracer, model
        self.signature = Signature(arguments.positional_names(model), source=tracer.locate())
        self.inputs: list[Input] = []
        stand_ins = []
        for name, argument in arguments.named(self.signature.positional, args, kwargs).items():
            arrays: list[Any] = []
            structure = take_apart(argument, arguments.is_array, arrays)
            tensors = []
            for path, part in by_path(structure, name):
                if isinstance(part, Slot):
                    part = Slot(self._add_argument(path, arrays[part.index]))
                    tensors.append(self.inputs[part.index].stand_ins[0])
                self.signature.expect(path, part)
            stand_ins.append(put_together(structure, tensors))
        self.args = stand_ins[: len(args)]
        self.kwargs = dict(zip(kwargs, stand_ins[len(args) :], strict=True))

    def _add_argument(self, path: str, array: Any) -> int:
        real = arguments.as_tensor(array)
        for index, known in enumerate(self.inputs):
            if known.real is real:
                return index
        self.inputs.append(
            self.tracer.argument(real, array.dims if isinstance(array, Dynamic) else ())
        )
        self.signature.types.append(self.inputs[-1].value.type)
        self.signature.paths.append(path)
        return len(self.inputs) - 1

    def finish(self, result: Any) -> Recording:
        tracer = self.tracer
        found: list[Any] = []
        structure = take_apart(result, _is_result, found)
        with tracer.recording():
            returned = [
                tracer.value(tracer.own(x)) if isinstance(x, torch.Tensor) else plain_number(x)
                for x in found
            ]
            writes, single_use = self._writes()
        tensors = [x for x in returned if isinstance(x, Pending)]
        outputs = [*tensors, *writes.values()]
        extraction = Extraction(
            nodes_behind(outputs, tracer.effects), (i.value for i in self.inputs)
        )
        targets = [extraction.value(written.value) for written in writes]
        graph = extraction.graph(outputs)
        written = [i for i, argument in enumerate(self.inputs) if argument in writes]
        self.signature.sharing = arguments.sharing([i.real for i in self.inputs], written)
        self.signature.pinned = {n: i.real for n, i in enumerate(self.inputs) if i in tracer.pinned}
        symbols = tracer.symbols
        state = list(extraction.inputs.items())[len(self.inputs) :]
        captured = {i.value for i in tracer.inputs.values()}
        return Recording(
            replace(
                graph,
                names=self._names(extraction),
                weights=frozenset(value for pending, value in state if pending in captured),
                conditions=tuple(symbols.conditions.values()) if symbols else (),
            ),
            {value: pending.data for pending, value in state},
            self.signature,
            structure,
            tuple(extraction.value(x) if isinstance(x, Pending) else x for x in returned),
            {len(tensors) + n: graph.inputs.index(target) for n, target in enumerate(targets)},
            dict(symbols.examples) if symbols else {},
            single_use,
        )

    def _writes(self) -> tuple[dict[Input, Pending], str]:
        """The final value of each input that was written to, or that was assigned another."""
        tracer = self.tracer
        final = {found: found.storage.value for found in tracer.inputs.values()}
        for found in list(final):
            for stand_in in found.stand_ins:
                if storage_of(stand_in) is not found.storage:
                    final[found] = tracer.value(stand_in)
        single_use = ""
        for old, new in tracer.snapshot.rebound():
            if (state := tracer.input_for(old)) and isinstance(new, torch.Tensor):
                final[state] = tracer.value(tracer.own(new))
        for found, value in list(final.items()):
            if value.type != found.value.type:
                del final[found]
                single_use = f"it replaces a tensor of {found.value.type} by one of {value.type}"
        if tracer.snapshot.started_an_optimizer(tracer.owns):
            single_use = "its optimizer had no state yet (take one eager step before tracing)"
        return {
            found: value for found, value in final.items() if value is not found.value
        }, single_use

    def _names(self, extraction: Extraction) -> dict[Value, str]:
        known = dict(reversed(list(self._named_tensors())))
        for old, new in self.tracer.snapshot.rebound():  # its attribute now holds the new one
            if id(new) in known:
                known.setdefault(id(old), known[id(new)])
        proposed = {i.value: known.get(id(i.real)) for i in self.tracer.inputs.values()}
        for found, path in zip(self.inputs, self.signature.paths, strict=True):
            proposed[found.value] = dotted(path)
        names: dict[str, Value] = {}
        for pending, value in extraction.inputs.items():
            names[unique(proposed.get(pending) or "constant", names)] = value
        return {value: name for name, value in names.items()}

    def _named_tensors(self) -> Iterator[tuple[int, str]]:
        """Names for the tensors that the model can reach, the best ones first."""
        variables: dict[str, Any] = {}
        if inspect.isfunction(self.model):
            with contextlib.suppress(ValueError):
                closure = inspect.getclosurevars(self.model)
                variables = {**closure.globals, **closure.nonlocals}
        roots = list(self.tracer.provenance.roots.items())
        roots += [(x, name) for name, x in variables.items() if isinstance(x, torch.nn.Module)]
        named = [
            (tensor, join_path(path, name))
            for root, prefix in roots
            for path, module in root.named_modules(prefix=prefix)
            for attributes in (*torch_private.own_tensors(module), vars(module))
            for name, tensor in attributes.items()
        ] + [(tensor, name) for name, tensor in variables.items()]
        for tensor, name in named:
            if isinstance(tensor, torch.Tensor):
                yield id(tensor), name
                if tensor.is_leaf and tensor.grad is not None:
                    yield id(tensor.grad), f"{name}.grad"
                for key, state in self.tracer.snapshot.optimizer_state(tensor):
                    yield id(state), f"{name}.{key}"

    def require_sizes_to_be_free(self, recording: Recording) -> None:
        for condition in recording.graph.conditions:
            symbol = fixed_symbol(condition)
            for path, type in zip(self.signature.paths, self.signature.types, strict=True):
                if symbol in type.shape:
                    raise ExplorerError(
                        f"Dimension {type.shape.index(symbol)} of {path} was marked dynamic, but "
                        f"this line works only for the size {recording.examples[symbol]}:\n"
                        f"{condition.source.excerpt()}\n"
                        "Use x.shape[dim] or -1 in place of a number, len() or int(), mark the "
                        "other inputs of that size too, or leave the dimension fixed."
                    )


def _is_result(thing: object) -> bool:
    return isinstance(thing, (torch.Tensor, *SYMBOLIC_NUMBERS))
