"""Records ATen ops as pure nodes. `trace`, the lazy device and decompositions all use it."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from explorer.errors import ExplorerError
from explorer.graph import Kind, Source, TensorType, leaves, map_arguments, resolve
from explorer.recording import host, torch_private
from explorer.recording.geometry import SYMBOLIC_NUMBERS, Geometry, plain_number
from explorer.recording.memo import Memo
from explorer.recording.ops.pending import IrNode, Pending
from explorer.recording.ops.storage import Storage
from explorer.recording.ops.tensor import LazyTensor, storage_of
from explorer.recording.shapes import inference, schemas
from explorer.recording.shapes.dense import require_dense, require_dense_layout
from explorer.recording.shapes.eager_probe import range_of
from explorer.recording.shapes.symbols import Symbols

Arguments = tuple[Any, ...]
Keywords = Mapping[str, Any]

_PLACEMENT = ("device", "layout", "pin_memory", "non_blocking")
PLAIN_CONSTANTS = {int, float, bool, type(None), torch.dtype}


class _Nesting(threading.local):
    depth = 0
    source: Source | None = None


class _Recording:
    """The context of `Recorder.recording`. A generator would add a tenth to each op's cost."""

    __slots__ = ("_lock", "_plain", "_thread")

    def __init__(self, thread: _Nesting, lock: Any) -> None:
        self._thread, self._lock, self._plain = thread, lock, torch_private.without_torch_function()

    def __enter__(self) -> None:
        try:  # an interrupt can come after either call
            self._thread.depth += 1
            self._lock.acquire()
            self._plain.__enter__()
        except KeyboardInterrupt:
            with contextlib.suppress(RuntimeError):  # the lock had not been taken yet
                self.__exit__(None, None, None)
            raise

    def __exit__(self, *error: Any) -> None:
        thread = self._thread
        thread.depth -= 1
        if not thread.depth:
            thread.source = None
        try:
            self._plain.__exit__(*error)
        finally:
            self._lock.release()


class _Outcome(NamedTuple):
    """The inferred results of a call, cached by its target and argument types."""

    results: Any  # geometries, in the structure that the op returns
    geometries: tuple[Geometry, ...]
    types: tuple[TensorType, ...]
    absent: tuple[int, ...]
    is_factory: bool

    @classmethod
    def of(cls, target: Any, results: Any) -> _Outcome:
        geometries = tuple(result for result in leaves(results) if result is not None)
        types = tuple(geometry.type for geometry in geometries)
        return cls(
            results, geometries, types, _absent(results), len(types) == 1 and _is_factory(target)
        )


_outcomes: Memo[_Outcome] = Memo()


class Recorder:
    """Records ops. Subclasses say where outside tensors come from, and how values are computed."""

    device = torch.device("cpu")  # what the tensors report
    is_open = True
    is_users = True  # the calls are a user's, so any that eager would reject must raise

    def __init__(self) -> None:
        self.effects: list[IrNode] = []  # nodes that must run even if nothing uses them
        self.symbols: Symbols | None = None
        self.epoch = 0  # the lazy device's step; each one replays its own views
        self.depends_on_layout = False  # with inputs in another memory order, values would differ
        self.lock = threading.RLock()
        self._thread = _Nesting()

    @property
    def examples(self) -> Mapping[Any, int]:
        return self.symbols.examples if self.symbols else {}

    # What subclasses decide

    def dispatch(self, op: Any, args: Arguments, kwargs: Keywords) -> Any:
        """Receives an op from PyTorch's dispatcher. Most go on to `dispatch.record_op`."""
        raise NotImplementedError

    def adopt(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns a tensor of this recorder that stands for a foreign tensor."""
        raise NotImplementedError

    def compute(self, values: Sequence[Pending]) -> list[torch.Tensor]:
        raise NotImplementedError

    def locate(self) -> Source:
        return Source()

    def memory_of(self, tensor: torch.Tensor) -> tuple[object, int]:
        """Returns an identity for the memory that eager would use, and the storage's offset."""
        return storage_of(tensor), 0

    def changed(self, storage: Storage) -> None:
        """Called when a storage is created or gets a new value."""

    def recorded(self, node: IrNode, tensors: Any) -> None:
        """Called when a node has been recorded, with the tensors for its results."""

    def observe(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns the tensor's values, for Python code that may branch on them."""
        return self.peek(tensor)

    def ask(self, op: Any, args: Arguments, kwargs: Keywords) -> Any:
        """Runs an op that returns Python values."""
        args, kwargs = map_arguments(lambda x: self.observe(x) if self.owns(x) else x, args, kwargs)
        with torch_private.plain_eager():
            return op(*args, **kwargs)

    def run_now(self, node: IrNode, operands: Mapping[Pending, torch.Tensor]) -> Any:
        sizes = self.examples
        with torch_private.plain_eager():
            return host.call(node, lambda x: operands[x] if type(x) is Pending else x, sizes)

    def result_geometries(self, node: IrNode, results: list[torch.Tensor]) -> list[Geometry]:
        return [Geometry.of(result)._replace(offset=0) for result in results]

    # Recording

    def recording(self) -> _Recording:
        """Returns a context in which all recorded nodes share one source, looked up once."""
        return _Recording(self._thread, self.lock)

    def source(self) -> Source:
        thread = self._thread
        if not thread.depth:
            return self.locate()
        if thread.source is None:
            thread.source = self.locate()
        return thread.source

    def call(self, target: Any, args: Arguments, kwargs: Keywords, writer: Any = None) -> Any:
        """Records a pure op, and returns its results as new tensors. If its in-place variant
        `writer` was called, a result that can replace the whole first argument does so instead."""
        kinds: list[Any] = [writer or target, self.is_users, torch.get_default_dtype()]
        operands, options = self._operands(args, kinds), {}
        if kwargs:
            kinds += (kwargs := without_placement(kwargs))
            options = dict(zip(kwargs, self._operands(kwargs.values(), kinds), strict=True))
        if float in kinds and schemas.is_pointwise(target):  # a learning rate changes no shape
            kinds = [range_of(kind) if type(kind) is float else kind for kind in kinds]
        key = tuple(kinds) if self.symbols is None else None
        outcome = _outcomes.get(key)
        if outcome is None:
            try:
                outcome = _Outcome.of(target, self._infer(target, args, kwargs, writer))
            except inference.NeedsData:
                return self.call_now(target, args, kwargs, Kind.DATA_DEPENDENT)
            if key is not None:
                _outcomes.keep(key, outcome)
        results, geometries, types, absent, is_factory = outcome
        if is_factory:
            options.setdefault("dtype", types[0].dtype)  # the default may change before it runs
        kind = Kind.PURE if types else Kind.ASSERTION
        node = IrNode(target, operands, options, types, self.source(), kind, absent)
        if not types and not isinstance(results, list):
            self.effects.append(node)
        if writer and (storage := storage_of(args[0])).is_replaced_by(args[0], types[0]):
            storage.replace(Pending(types[0], node))
            self.recorded(node, args[0])
            return args[0]
        return self._tensors(node, results, geometries)

    def _infer(self, target: Any, args: Arguments, kwargs: Keywords, writer: Any) -> Any:
        described = map_arguments(self.describe, args, kwargs)
        results = inference.infer(target, *described, self.symbols)
        if self.is_users and results is not None:
            results = inference.confirmed(target, *described, results, self.symbols)
            if writer:
                inference.confirm_write(writer, *described, results, self.symbols)
        return results

    def call_now(self, target: Any, args: Arguments, kwargs: Keywords, kind: Kind) -> Any:
        """Records an op that has to run at once, on the host."""
        node = self.node(target, args, without_placement(kwargs), kind)
        operands = node.operands
        # The strides of a data-dependent op's results follow those of its operands.
        given = filter(self.owns, leaves(args)) if kind is Kind.DATA_DEPENDENT else ()
        orders = {self.value(x): self.order_of(x) for x in given}
        computed = zip(operands, self.compute(operands), strict=True)
        with torch_private.plain_eager():
            values = {x: host.with_dim_order(tensor, orders.get(x)) for x, tensor in computed}
        results = self.run_now(node, values)
        tensors = [x for x in leaves(host.as_nested(results, _require_tensor)) if x is not None]
        with torch_private.plain_eager():
            node.known = [host.as_contiguous(tensor) for tensor in tensors]
        if kind is not Kind.DATA_DEPENDENT:
            self.effects.append(node)
        return self.finish(node, results, self.result_geometries(node, tensors))

    def node(self, target: Any, args: Arguments, kwargs: Keywords, kind: Kind) -> IrNode:
        options = dict(zip(kwargs, self._operands(kwargs.values(), []), strict=True))
        return IrNode(target, self._operands(args, []), options, (), self.source(), kind)

    def finish(self, node: IrNode, results: Any, geometries: Sequence[Geometry]) -> Any:
        """Gives a node its results, and returns tensors for them in the structure of `results`."""
        node.types = tuple(geometry.type for geometry in geometries)
        node.absent = _absent(results)
        return self._tensors(node, results, geometries)

    def _tensors(self, node: IrNode, results: Any, geometries: Sequence[Geometry]) -> Any:
        if type(results) is Geometry:
            tensors = self.wrap(Pending(node.types[0], node), geometries[0])
        elif type(results) is tuple and results == geometries:
            tensors = tuple(map(self.wrap, node.results(), geometries))
        else:
            flat = map(self.wrap, node.results(), geometries)
            tensors = host.as_nested(results, lambda _: next(flat))
        self.recorded(node, tensors)
        return tensors

    def record(self, op: Any, args: Arguments, type: TensorType, **kwargs: Any) -> Pending:
        """Records an op on values, whose one result has a known type."""
        return Pending(type, IrNode(op, args, kwargs, (type,), self.source()))

    def emit(self, op: Any, *args: Any, **kwargs: Any) -> Pending:
        """Records a single-result op on values, and infers its type."""
        result = inference.infer(op, *map_arguments(self.describe, args, kwargs), self.symbols)
        return self.record(op, args, result.type, **kwargs)

    # Tensors and their values

    def wrap(self, value: Pending, geometry: Geometry | None = None) -> Any:
        """Returns a tensor for the value, with a storage of its own."""
        geometry = geometry or Geometry.contiguous(value.type)
        if geometry.offset or geometry.conjugated or geometry.negated:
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
        storage = storage_of(tensor)
        return storage.read(storage.geometry_of(tensor))

    def order_of(self, tensor: torch.Tensor) -> tuple[int, ...] | None:
        """Returns the tensor's dim order in memory, or None if that is the contiguous order."""
        return Geometry.of(tensor).map(lambda size: resolve(size, self.examples)).permuted_order()

    def peek(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns a copy of the tensor's values for display. Unlike `observe`, it adds no guard."""
        (values,) = self.compute([self.value(tensor)])
        with torch_private.plain_eager():
            return values.clone()

    def describe(self, leaf: Any) -> Any:
        """Returns an argument as shape inference takes it: a geometry in place of a tensor."""
        if type(leaf) is LazyTensor:
            geometry = storage_of(leaf).geometry_of(leaf)
            return geometry._replace(offset=0) if geometry.offset else geometry
        if type(leaf) is Pending:
            return Geometry.contiguous(leaf.type)
        return plain_number(leaf)

    def _operands(self, arguments: Iterable[Any], kinds: list[Any]) -> tuple[Any, ...]:
        """Returns the arguments with values for tensors, and adds their cache key to `kinds`.

        This is where recording spends its time, so one pass does both.
        """
        operands = []
        for x in arguments:
            kind = type(x)
            if kind is LazyTensor:
                storage = x.untyped_storage().recorded
                geometry = storage.geometry_of(x)
                kinds.append(geometry._replace(offset=0) if geometry.offset else geometry)
                operands.append(
                    storage.value if geometry is storage.root else storage.read(geometry)
                )
            elif kind in PLAIN_CONSTANTS:
                kinds += (kind, x)
                operands.append(x)
            elif kind is list and x and type(x[0]) is int and self.symbols is None:
                kinds.append(x := tuple(x))
                operands.append(x)
            elif kind is list or kind is tuple:
                kinds += (tuple, len(x))
                operands.append(self._operands(x, kinds))
            else:
                x = plain_number(x) if kind in SYMBOLIC_NUMBERS else x
                kinds += (kind, x.type if kind is Pending else x)
                operands.append(x)
        return tuple(operands)

    def own(self, leaf: Any) -> Any:
        """Adopts the leaf if it is a foreign tensor."""
        if isinstance(leaf, torch.Tensor) and not self.owns(leaf):
            return self.adopt(require_dense(leaf))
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
        if types and any(map(torch_private.is_wrapper_class, types)):
            return NotImplemented  # the subclass redispatches the op to the tensors that it wraps
        if torch_private.is_composite(op):
            with self:
                return torch_private.run_composite(op, *args, **kwargs or {})
        if op.namespace == "prims" and hasattr(op, "impl_aten"):
            with self:
                return torch_private.run_primitive(op, *args, **kwargs or {})
        return self.recorder.dispatch(op, args, kwargs or {})


def without_placement(kwargs: Keywords) -> dict[str, Any]:
    """Drops the device and layout arguments: a graph says what is computed, not where."""
    require_dense_layout(kwargs.get("layout"))
    return {
        key: value
        for key, value in kwargs.items()
        if key not in _PLACEMENT and (value is not None or key == "rounding_mode")  # no default
    }


def _require_tensor(result: Any) -> torch.Tensor:
    if not isinstance(result, torch.Tensor):
        raise ExplorerError(
            f"An op that returns tensors and a Python {type(result).__name__} cannot be recorded. "
            "Call it in a function marked @explorer.python_op."
        )
    return require_dense(result)


def _absent(results: Any) -> tuple[int, ...]:
    flat = leaves(host.as_nested(results, lambda result: True))
    return tuple(i for i, result in enumerate(flat) if result is None)


def _is_factory(target: Any) -> bool:
    return isinstance(target, torch_private.OpOverload) and schemas.is_factory(target)
