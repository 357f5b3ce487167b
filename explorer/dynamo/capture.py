"""Records an FX graph of ATen ops, with Dynamo's symbolic sizes as ours."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from explorer.dynamo.frames import DynamoOrigin
from explorer.dynamo.result_views import chain_of_views
from explorer.dynamo.saved_images import TO_FIRST, TO_LAST, is_among_inputs
from explorer.dynamo.weights import LiveWeight
from explorer.errors import ExplorerError
from explorer.graph import Graph, Sizes, TensorType, Value, is_symbolic, leaves, resolve
from explorer.graph.names import unique
from explorer.graph.sizes import symbols_of
from explorer.recording import fx, torch_private
from explorer.recording.geometry import Geometry, plain_number
from explorer.recording.ops.pending import Extraction, Pending, nodes_behind
from explorer.recording.ops.tensor import storage_of
from explorer.recording.provenance import Provenance
from explorer.recording.shapes.dense import require_dense
from explorer.recording.structure import Slot, flatten
from explorer.recording.tracing.arguments import Signature
from explorer.recording.tracing.call import tracing
from explorer.recording.tracing.trace import Recording
from explorer.recording.tracing.tracer import TracedInput, Tracer

# A number that is no tensor's size comes in as the length of a further input, if it can be one.
_LENGTHS = range(2, 2**16)
_PERMUTE: Any = torch.ops.aten.permute.default


@dataclass(frozen=True)
class Result:
    """One result of the FX graph. Autograd and its views rely on its layout."""

    value: Any  # a position among the graph's outputs, a size, or a constant
    geometry: Geometry | None = None
    is_permuted: bool = False  # the graph gives it with its channels last


@dataclass(frozen=True)
class Capture:
    recording: Recording
    inputs: tuple[Any, ...]  # for each: an argument's position, a size that it carries, or data
    places: Mapping[Any, tuple[int, int | None]]  # each symbol's argument, and its dimension
    pinned: Mapping[int, Any]  # the numbers that were compiled in, by argument
    offsets: Mapping[int, int]  # of the arguments whose storage is addressed, by position
    results: tuple[Result, ...]
    permuted: Collection[int]  # the arguments that the graph takes with their channels last

    def sizes_for(self, args: Sequence[Any]) -> Sizes | None:
        """Returns the dynamic sizes of a call, or None if this graph does not serve it."""
        sizes = {s: args[i] if d is None else args[i].shape[d] for s, (i, d) in self.places.items()}
        are_lengths = all(args[i] in _LENGTHS for i, d in self.places.values() if d is None)
        is_same = all(args[i] == x for i, x in self.pinned.items()) and all(
            args[i].storage_offset() == x for i, x in self.offsets.items()
        )
        return sizes if are_lengths and is_same else None


def capture(
    graph: torch.fx.Graph, module: torch.fx.GraphModule, args: Sequence[Any], origin: DynamoOrigin,
    images: Collection[int],
) -> Capture:  # fmt: skip
    """Records a graph whose results share no memory. `module` has its constants and subgraphs.
    The results at the positions `images` get their channels last."""
    _require_cpu(module)
    with contextlib.closing(Tracer(Provenance())) as tracer, torch_private.plain_eager():
        return _Capturer(tracer, graph, args, origin).capture(module, images)


def _require_cpu(module: torch.fx.GraphModule) -> None:
    """Raises unless all tensors are dense and on the CPU, as our graphs record no device."""
    graphs = (x.graph for x in module.modules() if isinstance(x, torch.fx.GraphModule))
    examples = [node.meta.get("val") for graph in graphs for node in graph.nodes]
    for tensor in filter(torch.is_tensor, leaves(examples)):
        if not tensor.is_cpu:
            raise ExplorerError(
                f"it has a tensor on the device {tensor.device}. Keep the model and its inputs on "
                'the CPU, and choose where they run with options={"device": ...}.'
            )
        require_dense(tensor)


class _Capturer:
    def __init__(
        self,
        tracer: Tracer,
        graph: torch.fx.Graph,
        args: Sequence[Any],
        origin: DynamoOrigin,
    ) -> None:
        self._tracer, self._graph, self._args, self._origin = tracer, graph, args, origin
        self._nodes = graph.find_nodes(op="placeholder")
        self._sizes: dict[Any, Any] = {}  # ours for each of Dynamo's
        self._places: dict[Any, tuple[int, int | None]] = {}
        self._pinned: dict[int, Any] = {}
        self._permuted: dict[int, Geometry] = {}  # as the graph's ops expect them
        self._bind_sizes()
        self._inputs = {i: self._input(i) for i, x in enumerate(args) if torch.is_tensor(x)}

    def _bind_sizes(self) -> None:
        found: list[tuple[Any, int, int | None]] = []
        for position, node in enumerate(self._nodes):
            example = node.meta.get("val")
            shape = enumerate(example.shape) if torch.is_tensor(example) else [(None, example)]
            found += ((plain_number(size), position, dim) for dim, size in shape)
        symbolic = (x for x in found if is_symbolic(x[0]))
        for size, position, dim in sorted(
            symbolic, key=lambda x: (not x[0].is_Symbol, x[2] is None)
        ):
            given = self._args[position] if dim is None else self._args[position].shape[dim]
            if self._ours(size) is not None:
                continue
            if dim is None and not (type(given) is int and given in _LENGTHS):
                self._sizes[size] = self._pinned[position] = given
            else:
                self._sizes[size] = self._tracer.new_size(given)
                self._places[self._sizes[size]] = position, dim

    def _ours(self, size: Any) -> Any:
        """Returns one of Dynamo's sizes in our symbols, or None if the arguments do not fix it."""
        if not is_symbolic(size) or size in self._sizes:
            return self._sizes.get(size, size)
        if not size.free_symbols <= self._sizes.keys():
            return None
        size = size.xreplace(self._sizes)
        return size if size.free_symbols else resolve(size, {})

    def _geometry(self, example: torch.Tensor) -> Geometry | None:
        geometry = Geometry.of(example).map(self._ours)
        return None if None in (*geometry.shape, *geometry.strides, geometry.offset) else geometry

    def _input(self, position: int) -> TracedInput:
        example, real = self._nodes[position].meta["val"], self._args[position].detach()
        type = TensorType(tuple(self._ours(plain_number(n)) for n in example.shape), real.dtype)
        geometry = self._geometry(example) or Geometry.contiguous(type)
        geometry = Geometry(*geometry[:2], 0, real.dtype)
        if self._origin.phase == "backward" and is_among_inputs(self._nodes[position], real):
            self._permuted[position], real = geometry, real.permute(TO_LAST)
            geometry = Geometry.contiguous(_permuted(type, TO_LAST))
        return self._tracer.placeholder(real, geometry)

    def _permute(self, value: Pending, order: tuple[int, ...], node: torch.fx.Node) -> Pending:
        with self._tracer.provenance.at(self._origin.source_of(node)):
            return self._tracer.record(_PERMUTE, (value, order), _permuted(value.type, order))

    def _stand_in(self, position: int) -> Any:
        if position in self._permuted:
            node = next(iter(self._nodes[position].users), self._nodes[position])
            value = self._permute(self._inputs[position].value, TO_FIRST, node)
            return self._tracer.wrap(value, self._permuted[position])
        if position in self._inputs:
            return self._inputs[position].stand_ins[0]
        size = self._ours(plain_number(self._nodes[position].meta.get("val")))
        symbols = self._tracer.symbols
        return symbols.to_torch(size) if symbols and is_symbolic(size) else self._args[position]

    def capture(self, module: torch.fx.GraphModule, images: Collection[int]) -> Capture:
        tracer = self._tracer
        given = list(map(self._stand_in, range(len(self._args))))
        with tracing(tracer):
            ends = fx.interpret(
                self._graph, fx.attributes_of(module), self._origin.source_of, *given
            )
        for found in self._inputs.values():
            tensor = found.stand_ins[0]
            if storage_of(tensor) is not found.storage or Geometry.of(tensor) != found.storage.root:
                raise ExplorerError("it gives an input other memory or another shape.")
        outputs: dict[Pending, int] = {}
        nodes: Any = self._graph.output_node().args[0]
        pairs = enumerate(zip(nodes, ends, strict=True))
        results = tuple(self._result(*pair, outputs, n in images) for n, pair in pairs)
        written = {x.value: x.storage.value for x in self._inputs.values() if x.storage.history}
        ending = [*outputs, *written.values()]
        extraction = Extraction(nodes_behind(ending, tracer.effects), written)
        graph = extraction.graph(ending)
        writes = {len(outputs) + n: extraction.inputs[x] for n, x in enumerate(written)}
        recording, inputs = self._recording(graph, extraction.inputs, writes)
        guarded = self._places, self._pinned, self._offsets()
        return Capture(recording, inputs, *guarded, results, self._permuted.keys())

    def _offsets(self) -> dict[int, int]:
        """Returns the storage offsets that `as_strided` depends on, since Dynamo guards none."""
        calls = (x for x in self._graph.nodes if str(x.target).startswith("aten.as_strided"))
        owners = {chain_of_views(x.all_input_nodes[0])[-1] for x in calls}
        return {i: self._args[i].storage_offset() for i in self._inputs if self._nodes[i] in owners}

    def _result(self, node: Any, end: Any, outputs: dict[Pending, int], is_image: bool) -> Result:
        if not torch.is_tensor(end):
            return Result(plain_number(end))
        # The recorded strides are eager's, which the graph's fake ones may not be.
        tracer, is_dense = self._tracer, Geometry.of(end).memory_order() is not None
        geometry = None if is_dense else self._geometry(node.meta["val"])
        with tracer.recording():
            value = tracer.value(tracer.own(end))
        if is_image:
            value = self._permute(value, TO_LAST, node)
            geometry = Geometry.contiguous(value.type)
        place = outputs.setdefault(value, len(outputs))
        return Result(place, geometry or Geometry.of(end), is_image)

    def _recording(
        self, graph: Graph, values: Mapping[Pending, Value], writes: Mapping[int, Value]
    ) -> tuple[Recording, tuple[Any, ...]]:
        """Returns the recording and its inputs' origins: arguments, then weights and constants."""
        positions = {found.value: position for position, found in self._inputs.items()}
        inputs: dict[Value, Any] = {}
        labels, weights, state = {}, set(), {}
        for pending, value in sorted(values.items(), key=lambda x: positions.get(x[0], -1)):
            inputs[value] = position = positions.get(pending, pending.data)
            if pending not in positions:
                labels[value], state[value] = "constant", pending.data
                continue
            labels[value], is_weight = self._origin.input(self._nodes[position])
            weights |= {value} if is_weight else set()
            if is_weight and self._origin.phase == "forward":
                state[value] = LiveWeight(self._args[position])
        carried = {size for value in inputs for size in value.type.shape}
        for size in dict.fromkeys(x for op in graph.ops for x in symbols_of(op)):
            if size in self._places and size not in carried:
                carrier = Value(TensorType((size,), torch.float32))
                inputs[carrier], labels[carrier] = size, str(size)
        arguments, names = [x for x in inputs if x not in state], dict[str, Value]()
        for value in (order := (*arguments, *state)):
            names[unique(labels[value], names)] = value
        symbols, returned = self._tracer.symbols, graph.outputs[: len(graph.outputs) - len(writes)]
        paths = list(names)[: len(arguments)]
        signature = Signature(tuple(paths), {}, [x.type for x in arguments], paths)
        signature.source = replace(self._origin.cut.source, stack=self._origin.callers)
        for index, path in enumerate(paths):
            signature.expect(path, Slot(index))
        recording = Recording(
            replace(
                graph,
                inputs=order,
                names={value: name for name, value in names.items()},
                weights=frozenset(weights),
                conditions=tuple(symbols.conditions.values()) if symbols else (),
            ),
            state,
            signature,
            flatten(returned[0] if len(returned) == 1 else returned, _is_value, []),
            returned,
            {output: order.index(value) for output, value in writes.items()},
            dict(self._tracer.examples),
        )
        return recording, tuple(inputs[value] for value in order)


def _permuted(type: TensorType, order: tuple[int, ...]) -> TensorType:
    return type._replace(shape=tuple(type.shape[d] for d in order))


def _is_value(thing: object) -> bool:
    return type(thing) is Value
