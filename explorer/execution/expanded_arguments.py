"""Runs a call whose arguments `expand` has made large, without copying them at full size."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from explorer.execution.plan_cache import plan_for
from explorer.execution.run import Executable
from explorer.graph import Dim, Sizes, Value, is_symbolic
from explorer.recording.expanded import taking_unexpanded, unexpanded
from explorer.runtime.buffers import Buffer

WORTH_A_COMPILE = 2**25  # bytes of copies


class ExpandedArguments:
    """A program's code takes contiguous tensors, as any call may pass. For each way in which calls
    expand them, this compiles the same ops once more, to take the tensors at their real size."""

    def __init__(self, general: Executable, examples: Sizes, state: Mapping[Value, Buffer]) -> None:
        self._general, self._examples = general, examples
        self._constants = {x: state[x] for x in general.plan.graph.constants}
        self._variants: dict[Any, Executable] = {}

    def fitted(self, tensors: list[torch.Tensor]) -> tuple[Executable, list[torch.Tensor]]:
        """Returns the code for a call with these arguments, and the tensors that it takes."""
        general, plan = self._general, self._general.plan
        if all(unexpanded(x) is x for x in tensors):
            return general, tensors
        shapes, taken = self._real_shapes(tensors), list(tensors)
        for n, (value, tensor) in enumerate(zip(plan.inputs, tensors, strict=False)):
            if value in shapes:
                taken[n] = tensor.detach()[
                    tuple(slice(1 if x == 1 else None) for x in shapes[value])
                ]
        # Another executable folds and packs its own weights.
        price = WORTH_A_COMPILE + sum(x.to_host().nbytes for x in general.preloaded.values())
        if sum(x.nbytes - y.nbytes for x, y in zip(tensors, taken, strict=True)) < price:
            return general, tensors
        if (key := tuple(shapes.items())) not in self._variants:
            graph = taking_unexpanded(plan.graph, shapes)
            own = plan_for(graph, plan.target, plan.options, self._examples)
            self._variants[key] = Executable.load(own, general.device).with_constants(
                self._constants
            )
        return self._variants[key], taken

    def _real_shapes(self, tensors: Sequence[torch.Tensor]) -> dict[Value, tuple[Dim, ...]]:
        """A dynamic size keeps one dimension, from which the compiled code reads it."""
        graph, shapes = self._general.plan.graph, {}
        pairs = [(x, y, unexpanded(y).shape) for x, y in zip(graph.inputs, tensors, strict=False)]
        carried = {
            dim
            for value, tensor, real in pairs
            for dim, size, real_size in zip(value.type.shape, tensor.shape, real, strict=True)
            if size == real_size
        }
        for value, tensor, real in pairs:
            shape = list(value.type.shape)
            for d, dim in enumerate(shape):
                if real[d] != tensor.shape[d] and (dim in carried or not is_symbolic(dim)):
                    shape[d] = 1
                carried.add(dim)
            if tuple(shape) != value.type.shape and value not in graph.donated:
                shapes[value] = tuple(shape)
        return shapes
