"""The recorder behind one call of `trace`.

Its tensors report the CPU, so the model takes the very paths that it takes in eager. Real
tensors are never touched: each one that an op meets is replaced by a stand-in over a snapshot.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from explorer.errors import ExplorerError
from explorer.graph import Kind, Source, TensorType, leaves, map_arguments
from explorer.recording import host, torch_private
from explorer.recording.expanded import unexpanded
from explorer.recording.geometry import Geometry
from explorer.recording.memory import raise_if_out_of_memory
from explorer.recording.ops import pending
from explorer.recording.ops.dispatch import record_op
from explorer.recording.ops.guards import GUARD
from explorer.recording.ops.pending import IrNode, Pending
from explorer.recording.ops.recorder import Arguments, Keywords, Recorder
from explorer.recording.ops.storage import LiveStorages, Storage
from explorer.recording.ops.tensor import LazyTensor, recorder_of, storage_of
from explorer.recording.provenance import Provenance
from explorer.recording.shapes import inference
from explorer.recording.shapes.symbols import Symbols
from explorer.recording.state import Snapshot
from explorer.recording.tracing.arguments import overlap
from explorer.recording.tracing.rng_state import GET_STATE, Seeds
from explorer.settings import limit

aten: Any = torch.ops.aten

_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_copies: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()  # by id


@dataclass(eq=False)
class TracedInput:
    """A real tensor that the traced code was given, or that it reached by itself."""

    real: torch.Tensor
    value: Pending
    storage: Storage
    is_argument: bool
    stand_ins: list[torch.Tensor] = field(default_factory=list)


class NoValues(ExplorerError):
    """Recording needs the value of a tensor that is on the meta device."""


class NotARegion(ExplorerError):
    """A function passed to a higher-order op does something that a region cannot."""

    def __init__(
        self, tracer: Tracer, what: str, subject: str = "A branch or a loop's body"
    ) -> None:
        """`what` says what the subject does, and then in a second sentence what to do instead."""
        line = tracer.source().excerpt()
        other_way = 'call the model through torch.compile(backend="explorer")'
        super().__init__(f"{subject} {what}, or {other_way}.\n{line}")
        self.problem = f"{subject} {what.partition('. ')[0]}.\n{line}"


class Tracer(Recorder):
    def __init__(self, provenance: Provenance) -> None:
        super().__init__()
        self.provenance = provenance
        self.snapshot = Snapshot({})  # of the model's Python state, before the call
        self.seeds = Seeds(self)
        self.inputs: dict[Storage, TracedInput] = {}
        self.pinned: set[TracedInput] = set()  # arguments that the model also reaches by itself
        self.borrowed: dict[Storage, torch.Tensor] = {}  # tensors over the memory of NumPy arrays
        self.gradient_uses: dict[int, tuple[torch.Tensor, str, Any]] = {}  # the first, by id
        self.open_regions = 0
        self._python_results: list[Any] = []
        self._replayed: Iterator[Any] | None = None
        self._stand_ins: dict[int, tuple[torch.Tensor, torch.Tensor, TracedInput]] = {}
        self._by_memory: dict[tuple[int, Geometry], TracedInput] = {}
        self._results: dict[IrNode, Any] = {}
        self._shared_sizes: dict[tuple[object, int], Any] = {}
        self._is_propagating = False
        self._count, self._max_ops = itertools.count(1), limit("EXPLORER_GRAPH_OPS")
        self._live = LiveStorages()

    def live_tensors(self) -> list[torch.Tensor]:
        """Returns the computed tensors that something still refers to."""
        return [self.wrap(storage.value) for storage in self._live if storage.value.node]

    def versions(self) -> dict[Storage, Pending]:
        return {storage: storage.value for storage in self._live}

    def has_written(self, versions: Mapping[Storage, Pending]) -> bool:
        """Whether a tensor that existed at the time of these `versions` has changed since."""
        inputs = {storage: found.value for storage, found in self.inputs.items()}
        return any(storage.value is not value for storage, value in {**inputs, **versions}.items())

    def recorded(self, node: IrNode, tensors: Any) -> None:
        if next(self._count) > self._max_ops:
            raise ExplorerError(
                f"The trace has passed {self._max_ops:,.0f} ops:\n{node.source.excerpt()}\n"
                "A Python loop is unrolled, so trace one iteration, or raise EXPLORER_GRAPH_OPS."
            )

    def locate(self) -> Source:
        return self.provenance.locate()

    def close(self) -> None:
        """Ends the trace. Tensors that outlive it, as in a hook's list, then act as real ones."""
        self.is_open = False
        # Storages refer back to us, so these would otherwise wait for a full garbage collection.
        for held in (self._results, self.inputs, self.pinned, self._stand_ins, self._by_memory):
            held.clear()
        self.gradient_uses, self._python_results, self._replayed = {}, [], None
        self.borrowed = {}
        self.effects, self.provenance, self.snapshot = [], Provenance(), Snapshot({})

    def start_another_call(self) -> None:
        """Prepares to trace on from the model's current tensors. Python ops are not re-run."""
        self.inputs = {key: found for key, found in self.inputs.items() if not found.is_argument}
        self.effects, self.seeds, self._shared_sizes = [], Seeds(self), {}
        self._count, self._replayed = itertools.count(1), iter(self._python_results)

    def dispatch(self, op: Any, args: Arguments, kwargs: Keywords) -> Any:
        if not self.is_open:
            with torch_private.without_torch_function():
                args, kwargs = map_arguments(
                    lambda x: self.peek(x) if self.owns(x) else x, args, kwargs
                )
            return op(*args, **kwargs)
        if torch_private.is_inside_make_fx():  # which would see none of the ops that we take
            raise ExplorerError(
                "make_fx, which torch.func.linearize uses, cannot be recorded. Call it before the "
                "trace, or use torch.func.jvp."
            )
        with self.recording():
            if op is aten.lift_fresh.default and not self.owns(args[0]):
                return self._literal(args[0])
            return record_op(self, op, args, kwargs)

    # Inputs

    def argument(
        self,
        real: torch.Tensor,
        dynamic_dims: Sequence[int],
        container: object = None,
        names: Mapping[int, str] | None = None,
    ) -> TracedInput:
        """Adds an argument as an input. Dynamic sizes share a symbol if they have the same name, or
        if they are equal and on the same axis of a `container`'s tensors."""
        values = _snapshot(real)
        geometry = Geometry.of(real)
        if dynamic_dims:
            # PyTorch treats a size of 1 as a special case, so the example is made larger.
            repeats = [1 + (d in dynamic_dims and n == 1) for d, n in enumerate(real.shape)]
            values = values.repeat(repeats)
            shape: list[Any] = list(values.shape)
            for d in dynamic_dims:
                family = names[d] if names and d in names else (container or object(), d)
                if (key := (family, real.shape[d])) not in self._shared_sizes:
                    self._shared_sizes[key] = self.new_size(shape[d])
                shape[d] = self._shared_sizes[key]
            type = TensorType(tuple(shape), real.dtype)
            geometry = Geometry.in_order(type, geometry.permuted_order())
        found = self._add_input(real, values, geometry, is_argument=True)
        if real.requires_grad:  # its gradient must be one thing, however the model reaches it
            self._stand_ins[id(real)] = (real, found.stand_ins[0], found)
        return found

    def placeholder(self, real: torch.Tensor, geometry: Geometry) -> TracedInput:
        """Adds an argument with a given geometry and no copy, so it must not change meanwhile."""
        return self._add_input(real, real, geometry, is_argument=True)

    def adopt(self, tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in self._stand_ins:
            geometry = Geometry.of(tensor)
            key = (torch_private.storage_identity(tensor), geometry)
            if key in self._by_memory:
                self._add_stand_in(self._by_memory[key], tensor)
            else:
                self._by_memory[key] = self._add_input(
                    tensor, _shared_copy(tensor), geometry, False
                )
            found = self._by_memory[key]
            self._stand_ins[id(tensor)] = (tensor, found.stand_ins[-1], found)
            if self.keeps_own_gradient(tensor):
                self.snapshot.add({"weight": tensor})
        _, stand_in, found = self._stand_ins[id(tensor)]
        if found.is_argument:
            self.pinned.add(found)
        return stand_in

    def input_for(self, real: torch.Tensor) -> TracedInput | None:
        return self._stand_ins[id(real)][2] if id(real) in self._stand_ins else None

    def stand_in_for(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """Returns the recorded tensor that stands for this one, or None if no op has used it."""
        if self.owns(tensor):
            return tensor
        return self._stand_ins[id(tensor)][1] if id(tensor) in self._stand_ins else None

    def keeps_own_gradient(self, real: torch.Tensor) -> bool:
        """Whether autograd sees the real weight: `autograd.Function` offers no way to swap it."""
        found = self.input_for(real)
        is_weight = found is not None and not found.is_argument
        return is_weight and real.requires_grad and real.is_leaf and real.device == self.device

    def blank(self, geometry: Geometry) -> Any:
        return torch_private.without_data_pointer(super().blank(geometry))

    def _add_input(
        self, real: torch.Tensor, values: torch.Tensor, geometry: Geometry, is_argument: bool
    ) -> TracedInput:
        value = Pending(geometry.type, data=values)
        storage = storage_of(self.wrap(value, geometry))
        storage.is_slice_of_larger = (
            real.untyped_storage().nbytes() > real.numel() * real.element_size()
        )
        new = TracedInput(real, value, storage, is_argument)
        for other in self.inputs.values():
            if other.storage.history:
                self._propagate_write(other, new)
        self.inputs[storage] = new
        self._add_stand_in(new, real)
        return new

    def _add_stand_in(self, found: TracedInput, real: torch.Tensor) -> None:
        with torch_private.inference_mode(False):
            tensor = self.blank(found.storage.root)
        tensor.untyped_storage().recorded = found.storage
        tensor.requires_grad = real.requires_grad  # torch.func's transforms forbid the method
        if isinstance(real, torch.nn.Parameter):
            torch_private.mark_as_parameter(tensor)
        found.stand_ins.append(tensor)

    def _literal(self, tensor: torch.Tensor) -> torch.Tensor:
        """Records a `torch.tensor(...)` literal. It is new on each call, so it is never state."""
        values = real_values(tensor)
        if values.dim() == 0:
            with torch_private.plain_eager():
                number = values.item()
            return self.call(aten.scalar_tensor.default, (number,), {"dtype": values.dtype})
        literal = self.wrap(Pending(TensorType.of(values), data=values), Geometry.of(tensor))
        if not tensor.untyped_storage().resizable():
            self.borrowed[storage_of(literal)] = tensor
        return literal

    # Inputs that share memory

    def memory_of(self, tensor: torch.Tensor) -> tuple[object, int]:
        if (found := self.inputs.get(storage_of(tensor))) is None:
            return super().memory_of(tensor)
        return torch_private.storage_identity(found.real), int(found.real.storage_offset())

    def changed(self, storage: Storage) -> None:
        self._live.add(storage)
        if storage in self.inputs and not self._is_propagating:
            for other in self.inputs.values():
                if other.storage is not storage:
                    self._propagate_write(self.inputs[storage], other)

    def _propagate_write(self, written: TracedInput, other: TracedInput) -> None:
        """Propagates a write to `other`, where the two inputs overlap in memory."""
        distance = overlap(written.real, other.real)
        if distance is None:
            return
        source, target = written.storage, other.storage
        if source.root.dtype != target.root.dtype:
            raise ExplorerError(
                "The model writes to a tensor that shares memory with one of another dtype. "
                "Pass a .clone() of one of them."
            )
        if written.is_argument != other.is_argument:
            self.pinned.add(written if written.is_argument else other)
        shift = distance // source.root.dtype.itemsize
        here = source.root._replace(offset=max(0, -shift))
        there = target.root._replace(offset=max(0, shift))
        memory = self.emit(aten.zeros.default, (max(here.span, there.span),), dtype=here.dtype)
        memory = source.scattered(target.scattered(memory, there, target.value), here, source.value)
        self._is_propagating = True
        try:
            target.replace(target.strided(memory, there))
        finally:
            self._is_propagating = False

    # Values that Python needs

    def compute(self, values: Sequence[Pending]) -> list[torch.Tensor]:
        if self.open_regions:
            raise NotARegion(self, "reads a value or draws random numbers. Do that before it")
        if any(
            operand.data is not None and operand.data.is_meta
            for operand in (*values, *(x for n in pending.nodes_behind(values) for x in n.operands))
        ):
            raise NoValues(
                "The model reads a value that depends on a tensor on the meta device, which has "
                f"none. Give that tensor real values.\n{self.source().excerpt()}"
            )
        return pending.evaluate(values, self.examples, self._results if self.is_open else {})

    def observe(self, tensor: torch.Tensor) -> torch.Tensor:
        values = self.peek(tensor)
        if self.is_open:
            self._guard(self.value(tensor), values)
        return values

    def ask(self, op: Any, args: Arguments, kwargs: Keywords) -> Any:
        """Runs an op that returns a Python value. For a comparison, only the answer is guarded."""
        if op is aten.equal.default:
            return args[0].shape == args[1].shape and bool((args[0] == args[1]).all())
        if op is aten.allclose.default:
            return bool(torch.isclose(*args, **kwargs).all())
        return super().ask(op, args, kwargs)

    def _guard(self, value: Pending, values: torch.Tensor) -> None:
        with torch_private.plain_eager():
            is_scalar = value.type.numel == 1
            expected = (
                values.item() if is_scalar else Pending(TensorType.of(values), data=values.clone())
            )
        self.effects.append(IrNode(GUARD, (value, expected), {}, (), self.source(), Kind.ASSERTION))

    # Ops that run as they are recorded

    def call_now(self, target: Any, args: Arguments, kwargs: Keywords, kind: Kind) -> Any:
        if kind is Kind.DATA_DEPENDENT:
            return super().call_now(target, args, kwargs, kind)
        given = (x for x in leaves((args, *kwargs.values())) if isinstance(x, torch.Generator))
        generator = next(given, None)
        stream = self.seeds.before_draw(generator)
        if generator is not None:
            args, kwargs = map_arguments(lambda x: stream if x is generator else x, args, kwargs)
        results = super().call_now(target, args, kwargs, kind)
        self.seeds.after_draw(generator, self.effects[-1])
        return results

    def run_now(self, node: IrNode, operands: Mapping[Pending, torch.Tensor]) -> Any:
        if node.kind is not Kind.PYTHON:
            return super().run_now(node, operands)
        if self._replayed is not None:
            return next(self._replayed)
        self._python_results.append(super().run_now(node, operands))
        return self._python_results[-1]

    def result_geometries(self, node: IrNode, results: list[torch.Tensor]) -> list[Geometry]:
        """Returns the results' geometries, with a symbol for each size that may vary by call."""
        geometries = super().result_geometries(node, results)
        if not results or (self.symbols is None and node.kind is not Kind.DATA_DEPENDENT):
            return geometries
        call = (node.target, *map_arguments(self._describe_operand, node.args, node.kwargs))
        if node.target is GET_STATE:
            return geometries
        if node.kind is Kind.RANDOM:
            with_symbols = inference.infer(*call, self.symbols)
            return [geometry for geometry in leaves(with_symbols) if geometry is not None]
        if node.kind is Kind.PYTHON:
            return [self._like_an_operand(node, geometry) for geometry in geometries]
        tokens = inference.data_dependent_dims(*call, self.symbols)
        if tokens is None:
            return geometries
        follows_symbols = not all(operand.type.is_static for operand in node.operands)
        sizes: dict[Any, Any] = {}

        def size(token: Any, example: int) -> Any:
            if token is None:
                return self.new_size(example) if follows_symbols and example > 1 else example
            if token not in sizes:
                sizes[token] = self.new_size(example)
            return sizes[token]

        return [
            Geometry.in_order(
                TensorType(tuple(map(size, dims, result.shape)), result.dtype),
                result.permuted_order(),
            )
            for dims, result in zip(tokens, geometries, strict=True)
        ]

    def _like_an_operand(self, node: IrNode, geometry: Geometry) -> Geometry:
        """Gives a Python op's result a dynamic size wherever an operand has the same size."""
        assert self.symbols is not None
        examples = self.symbols.examples
        known = {
            (place, examples[dim]): dim
            for operand in node.operands
            for place, dim in enumerate(operand.type.shape)
            if dim in examples
        }
        shape = tuple(known.get(pair, pair[1]) for pair in enumerate(geometry.shape))
        return Geometry.contiguous(TensorType(shape, geometry.dtype))

    def _describe_operand(self, leaf: Any) -> Any:
        if type(leaf) is host.GeneratorRef:
            return None
        return leaf.geometry if type(leaf) is host.Blank else self.describe(leaf)

    def new_size(self, example: int) -> Any:
        if self.symbols is None:
            self.symbols = Symbols(self.source)
        return self.symbols.new_size(example)


def _snapshot(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a private copy. That of a large expanded tensor is expanded too."""
    if (small := unexpanded(tensor)) is tensor:
        return real_values(tensor)
    with torch_private.plain_eager():
        return real_values(small).expand(tensor.shape)


def _shared_copy(weight: torch.Tensor) -> torch.Tensor:
    """Returns a read-only copy, and reuses an earlier trace's if it has the same bits."""
    copy = _copies.get(id(weight))
    if copy is None or not has_same_bits(copy, weight):
        copy = _copies[id(weight)] = _snapshot(weight)
    return copy


def has_same_bits(copy: torch.Tensor, weight: torch.Tensor) -> bool:
    bits = _BITS.get(weight.dtype.itemsize)
    is_plain = type(weight) in (torch.Tensor, torch.nn.Parameter) and weight.is_cpu
    if not (bits and is_plain and copy.is_cpu and copy.dtype == weight.dtype):
        return False
    with torch_private.plain_eager():
        return torch.equal(copy.view(bits), weight.resolve_conj().resolve_neg().view(bits))


def real_values(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a private, contiguous copy on the CPU. A lazy tensor's work stays pending."""
    with torch_private.plain_eager():
        if type(tensor) is LazyTensor:
            recorder = recorder_of(tensor)
            (tensor,) = pending.evaluate([recorder.value(tensor)], recorder.examples, {})
        device = "meta" if tensor.is_meta else "cpu"
        try:
            return torch.empty(tensor.shape, dtype=tensor.dtype, device=device).copy_(tensor)
        except RuntimeError as error:
            raise_if_out_of_memory(error, [TensorType.of(tensor)])
            raise
