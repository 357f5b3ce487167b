"""One call of a program that can be repeated, on its device or in eager, leaving no trace."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy
import torch

from explorer.execution.plan import Plan
from explorer.execution.run import Run, bind_sizes, evaluate
from explorer.graph import Graph, Op, Sizes, Value, is_symbolic, leaves
from explorer.recording import host, torch_private
from explorer.recording.state import Snapshot
from explorer.recording.structure import by_path
from explorer.recording.tracing.python_op import PythonCall
from explorer.runtime.buffers import Buffer


@dataclass(frozen=True)
class Call:
    plan: Plan
    graph: Graph  # as recorded, with today's names
    inputs: Sequence[Buffer]  # the call's tensors, then the program's state
    sizes: Sizes

    def on_device(self, plan: Plan | None = None) -> list[torch.Tensor]:
        """The outputs of the program's plan, or of another for the same inputs."""
        with self.same_draws(), torch_private.plain_eager():
            outputs = Run(plan or self.plan, self.inputs, self.sizes).execute()
            return [output.to_host() for output in outputs]

    def given(self) -> dict[Value, torch.Tensor]:
        with torch_private.plain_eager():
            return {
                x: data.to_host() for x, data in zip(self.graph.inputs, self.inputs, strict=True)
            }

    def in_eager(self) -> tuple[dict[Value, torch.Tensor], dict[Any, int]]:
        """Every value, and the size that each symbol had."""
        tensors, sizes = self.given(), dict(self.sizes)
        with self.same_draws():
            evaluate(self.graph.ops, tensors, sizes)
        return tensors, sizes

    def eager_replay(self) -> Callable[[], None]:
        """The recorded ops at eager's own speed: views stay views, and values are freed early."""
        steps = [(op, _caller(op), dying) for op, dying in self.graph.last_uses().items()]
        given = self.given()

        def replay() -> None:
            tensors, sizes = dict(given), dict(self.sizes)
            for op, call, dying in steps:
                try:
                    results = call(tensors, sizes)
                except RuntimeError:
                    # A view that needs its operand packed, as a graph's values are.
                    results = host.run(
                        op, lambda x: host.packed(tensors[x]) if type(x) is Value else x, sizes
                    )
                tensors.update(zip(op.results, results, strict=False))
                for value in dying:
                    tensors.pop(value, None)

        return replay

    @contextlib.contextmanager
    def same_draws(self) -> Iterator[None]:
        """Puts back every generator that a draw may use, and the state of Python ops."""
        constants = (x for op in self.graph.ops for x in leaves((op.args, *op.kwargs.values())))
        streams = [x.find() for x in constants if isinstance(x, host.GeneratorRef)]
        states = [(x, x.get_state()) for x in (torch.default_generator, *streams) if x is not None]
        calls = [op.target for op in self.graph.ops if isinstance(op.target, PythonCall)]
        reached = [[x.function, *(part for _, part in by_path(x.structure, ""))] for x in calls]
        try:
            with Snapshot({"": [random, numpy.random, reached]}).restoring():
                yield
        finally:
            for generator, state in states:
                generator.set_state(state)


def _caller(op: Op) -> Callable[[dict[Value, Any], dict[Any, int]], Sequence[Any]]:
    """Most ops take a short way, so that our own overhead is no more than a module's."""

    def in_general(tensors: dict[Value, Any], sizes: dict[Any, int]) -> Sequence[Any]:
        returned = host.call(op, lambda x: tensors[x] if type(x) is Value else x, sizes)
        results = [x for x in leaves(host.as_nested(returned, lambda x: x)) if x is not None]
        bind_sizes(op, results, sizes)
        return results

    def directly(tensors: dict[Value, Any], sizes: dict[Any, int]) -> Sequence[Any]:
        result = op.target(*[tensors[x] if type(x) is Value else x for x in op.args], **op.kwargs)
        return result if isinstance(result, tuple | list) else (result,)

    nested = leaves([*(x for x in op.args if type(x) is not Value), *op.kwargs.values()])
    is_plain = not any(
        isinstance(x, Value | host.Blank | host.GeneratorRef) or is_symbolic(x) for x in nested
    )
    is_static = all(result.type.is_static for result in op.results)
    return directly if is_plain and is_static and not op.absent else in_general
