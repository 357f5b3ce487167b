"""Records ATen ops as pure nodes. `trace`, the lazy device and decompositions all use it."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from explorer.errors import ExplorerError
from explorer.graph import Kind, Source, TensorType, leaves, map_arguments
from explorer.recording import (
    draws,
    host,
    inference,
    rewrites,
    schemas,
    torch_private,
    views,
    writes,
)
from explorer.recording.geometry import Geometry, plain_number
from explorer.recording.pending import Node, Pending
from explorer.recording.schemas import Role
from explorer.recording.storage import Storage
from explorer.recording.symbols import Symbols
from explorer.recording.tensor import LazyTensor, storage_of

Arguments = tuple[Any, ...]
Keywords = Mapping[str, Any]

_PLACEMENT = ("device", "layout", "pin_memory", "non_blocking")


class _Thread(threading.local):
    depth = 0
    source: Source | None = None


class Recorder:
    """Subclasses say where outside tensors come from, and how a value is computed."""

    device = torch.device("cpu")  # what the tensors report
    is_open = True

    def __init__(self) -> None:
        self.effects: list[Node] = []  # nodes that must run even if nothing uses them
        self.symbols: Symbols | None = None
        self.epoch = 0
        self._thread = _Thread()

    # What subclasses decide

    def adopt(self, tensor: torch.Tensor) -> torch.Tensor:
        """One of our tensors that stands for somebody else's."""
        raise NotImplementedError

    def compute(self, values: Sequence[Pending]) -> list[torch.Tensor]:
        raise NotImplementedError

    def locate(self) -> Source:
        return Source()

    def changed(self, storage: Storage) -> None:
        """The storage is new, or has a new value."""

    def observe(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor's values, for Python code that may act on them."""
        return self.peek(tensor)

    def ask(self, op: Any, args: Arguments, kwargs: Keywords) -> Any:
        """Runs an op that returns Python values."""
        args, kwargs = map_arguments(lambda x: self.observe(x) if self.owns(x) else x, args, kwargs)
        with torch_private.plain_eager():
            return op(*args, **kwargs)

    def run_now(self, node: Node, operands: Mapping[Pending, torch.Tensor]) -> Any:
        sizes = self.symbols.examples if self.symbols else {}
        with torch_private.plain_eager():
            return host.call(node, lambda x: operands[x] if type(x) is Pending else x, sizes)

    def result_geometries(self, node: Node, results: list[torch.Tensor]) -> list[Geometry]:
        return [Geometry.of(result)._replace(offset=0) for result in results]

    # Recording

    def dispatch(self, op: Any, args: Arguments, kwargs: Keywords) -> Any:
        with self.recording():
            role = schemas.role(op)
            if role is Role.COMPOSITE:
                return torch_private.run_composite(op, *args, **kwargs)
            args, kwargs = map_arguments(self.own, args, kwargs)
            if op in rewrites.REWRITES:
                return rewrites.REWRITES[op](self, *args, **kwargs)
            if role is Role.FOREACH:
                return torch_private.run_foreach_as_loop(op, *args, **kwargs)
            if schemas.is_random(op, args, kwargs):
                return draws.record_draw(self, op, args, kwargs)
            return _BY_ROLE[role](self, op, args, kwargs)

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """All that is recorded inside has one source, which is found once."""
        thread = self._thread
        thread.depth += 1
        try:
            with torch_private.without_torch_function():
                yield
        finally:
            thread.depth -= 1
            if not thread.depth:
                thread.source = None

    def source(self) -> Source:
        thread = self._thread
        if not thread.depth:
            return self.locate()
        if thread.source is None:
            thread.source = self.locate()
        return thread.source

    def call(self, target: Any, args: Arguments, kwargs: Keywords) -> Any:
        """Records a function of tensors, and returns its results as new tensors."""
        kwargs = without_placement(kwargs)
        try:
            described = map_arguments(self.describe, args, kwargs)
            results = inference.infer(target, *described, self.symbols)
        except inference.NeedsData:
            return self.call_now(target, args, kwargs, Kind.DATA_DEPENDENT)
        flat = list(leaves(results))
        geometries = [result for result in flat if result is not None]
        if "dtype" not in kwargs and _is_factory(target) and len(geometries) == 1:
            kwargs["dtype"] = geometries[0].dtype  # the default dtype may change before it runs
        node = self.node(target, args, kwargs, Kind.PURE if geometries else Kind.ASSERTION)
        if not geometries and not isinstance(results, list):
            self.effects.append(node)
        return self.finish(node, results, geometries)

    def call_now(self, target: Any, args: Arguments, kwargs: Keywords, kind: Kind) -> Any:
        """Records an op that has to run at once, on the host."""
        node = self.node(target, args, without_placement(kwargs), kind)
        operands = node.operands
        results = self.run_now(node, dict(zip(operands, self.compute(operands), strict=True)))
        tensors = [
            result for result in leaves(host.as_nested(results, _dense)) if result is not None
        ]
        with torch_private.plain_eager():
            node.known = [host.packed(tensor) for tensor in tensors]
        if kind is not Kind.DATA_DEPENDENT:
            self.effects.append(node)
        return self.finish(node, results, self.result_geometries(node, tensors))

    def node(self, target: Any, args: Arguments, kwargs: Keywords, kind: Kind) -> Node:
        args, kwargs = map_arguments(self._operand, args, kwargs)
        return Node(target, args, kwargs, (), self.source(), kind)

    def finish(self, node: Node, results: Any, geometries: Sequence[Geometry]) -> Any:
        """Gives a node its results, and returns tensors for them in the structure of `results`."""
        node.types = tuple(geometry.type for geometry in geometries)
        flat = leaves(host.as_nested(results, lambda result: True))
        node.absent = tuple(i for i, result in enumerate(flat) if result is None)
        tensors = map(self.wrap, node.results(), geometries)
        return host.as_nested(results, lambda _: next(tensors))

    def record(self, op: Any, args: Arguments, type: TensorType, **kwargs: Any) -> Pending:
        """Records an op on values, whose one result has a known type."""
        return Pending(type, Node(op, args, kwargs, (type,), self.source()))

    def emit(self, op: Any, *args: Any, **kwargs: Any) -> Pending:
        """Records an op on values that has one result."""
        result = inference.infer(op, *map_arguments(self.describe, args, kwargs), self.symbols)
        return self.record(op, args, result.type, **kwargs)

    # Tensors and their values

    def wrap(self, value: Pending, geometry: Geometry | None = None) -> Any:
        """A tensor with a storage of its own."""
        geometry = geometry or Geometry.contiguous(value.type)
        geometry = geometry._replace(offset=0, conjugated=False, negated=False)
        tensor = self.blank(geometry)
        tensor.untyped_storage().recorded = storage = Storage(self, geometry, value)
        self.changed(storage)
        return tensor

    def blank(self, geometry: Geometry) -> Any:
        if self.symbols is None:
            return torch_private.make_wrapper(LazyTensor, geometry, self.device)
        with self.symbols.asked_by_torch():
            return torch_private.make_wrapper(
                LazyTensor, geometry.map(self.symbols.to_torch), self.device
            )

    def owns(self, thing: object) -> bool:
        return type(thing) is LazyTensor and storage_of(thing).recorder is self

    def value(self, tensor: torch.Tensor) -> Pending:
        return storage_of(tensor).read(Geometry.of(tensor))

    def peek(self, tensor: torch.Tensor) -> torch.Tensor:
        """A copy of the tensor's values, for display."""
        (values,) = self.compute([self.value(tensor)])
        with torch_private.plain_eager():
            return values.clone()

    def describe(self, leaf: Any) -> Any:
        """What shape inference needs to know of an argument."""
        if type(leaf) is LazyTensor:
            return Geometry.of(leaf)._replace(offset=0)
        if type(leaf) is Pending:
            return Geometry.contiguous(leaf.type)
        return plain_number(leaf)

    def _operand(self, leaf: Any) -> Any:
        return self.value(leaf) if type(leaf) is LazyTensor else plain_number(leaf)

    def own(self, leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor) and not self.owns(leaf):
            return self.adopt(_dense(leaf))
        return leaf


class Capturing(torch_private.DispatchMode):
    """Sends the recorder every op of this thread, even those that have none of its tensors."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_dispatch__(  # type: ignore[override]
        self, op: Any, types: Any, args: Arguments = (), kwargs: Any = None
    ) -> Any:
        if op.namespace == "profiler":
            return op(*args, **kwargs or {})
        if torch_private.is_composite(op):
            with self:
                return torch_private.run_composite(op, *args, **kwargs or {})
        return self.recorder.dispatch(op, args, kwargs or {})


def without_placement(kwargs: Keywords) -> dict[str, Any]:
    """A graph says what is computed, not where."""
    if kwargs.get("layout") not in (None, torch.strided):
        raise _not_dense(kwargs["layout"])
    kept = {key: value for key, value in kwargs.items() if key not in _PLACEMENT}
    return {
        k: v for k, v in kept.items() if v is not None or k == "rounding_mode"
    }  # it has no default


def _is_factory(target: Any) -> bool:
    return isinstance(target, torch_private.OpOverload) and schemas.is_factory(target)


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise _not_dense(tensor.layout if tensor.layout != torch.strided else "nested or quantized")
    return tensor


def _not_dense(kind: object) -> ExplorerError:
    return ExplorerError(
        f"Only dense tensors can be recorded, and this one is {kind}. Convert it with "
        ".to_dense(), or use it inside a function marked @explorer.python_op."
    )


_BY_ROLE: dict[Role, Callable[..., Any]] = {
    Role.VIEW: views.record_view,
    Role.VIEW_IN_PLACE: views.record_view_in_place,
    Role.WRITE: writes.record_write,
    Role.READ: lambda recorder, *call: recorder.ask(*call),
    Role.PURE: lambda recorder, *call: recorder.call(*call),
}
