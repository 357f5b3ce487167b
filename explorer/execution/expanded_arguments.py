"""Runs a call whose arguments `expand` has made large, without copying them at full size."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from explorer.execution.plan_cache import plan_for
from explorer.execution.run import Executable
from explorer.graph import Dim, Sizes, Value, is_symbolic
from explorer.recording.expanded import unexpanded, with_unexpanded_inputs
from explorer.runtime.buffers import Buffer

WORTH_A_COMPILE = 2**25  # bytes of copies


class ExpandedArguments:
    """Compiles a graph again for each pattern of broadcast (stride 0) arguments that calls pass.
    The usual code takes contiguous tensors, so it would need them copied at full size."""

    def __init__(
        self,
        general: Executable,
        positions: Mapping[Value, int],
        examples: Sizes,
        state: Mapping[Value, Buffer],
    ) -> None:
        """`positions` says which of a call's arguments each input is."""
        self._general, self._positions, self._examples = general, positions, examples
        self._constants = {x: state[x] for x in general.plan.graph.constants}
        self._variants: dict[Any, Executable] = {}

    def fitted(self, arguments: Sequence[Any]) -> tuple[Executable, Sequence[Any]]:
        """Returns the code for a call with these arguments, and what to pass it in their place."""
        general, plan = self._general, self._general.plan
        shapes = self._real_shapes({x: arguments[n] for x, n in self._positions.items()})
        taken, saving = list(arguments), 0
        for value, shape in shapes.items():
            full = arguments[position := self._positions[value]]
            taken[position] = full.detach()[tuple(slice(1 if n == 1 else None) for n in shape)]
            saving += full.nbytes - taken[position].nbytes
        # A user's pass or schedule might treat the other graph differently.
        if saving < self._min_saving or plan.options.passes or plan.options.schedules:
            return general, arguments
        if (key := tuple(shapes.items())) not in self._variants:
            graph = with_unexpanded_inputs(plan.graph, shapes)
            own = plan_for(graph, plan.target, plan.options, self._examples)
            loaded = Executable.load(own, general.device)
            self._variants[key] = loaded.with_constants(self._constants)
        return self._variants[key], taken

    @functools.cached_property
    def _min_saving(self) -> int:
        """The bytes that a variant must save. It folds and packs its own copy of the weights."""
        return WORTH_A_COMPILE + sum(x.to_host().nbytes for x in self._general.preloaded.values())

    def _real_shapes(self, tensors: Mapping[Value, torch.Tensor]) -> dict[Value, tuple[Dim, ...]]:
        """Returns the shapes to take the expanded tensors in. Each dynamic size keeps one
        dimension, from which the compiled code reads it."""
        graph = self._general.plan.graph
        found = ((x, unexpanded(y), y) for x, y in tensors.items() if x not in graph.donated)
        if not (real := {x: small.shape for x, small, full in found if small is not full}):
            return {}
        carried = {dim for x in graph.inputs if x not in real for dim in x.type.shape}
        shapes = {}
        for value, sizes in real.items():
            shape = list(value.type.shape)
            for d, dim in enumerate(shape):
                if sizes[d] != tensors[value].shape[d] and (dim in carried or not is_symbolic(dim)):
                    shape[d] = 1
                carried.add(dim)
            shapes[value] = tuple(shape)
        return shapes
