"""One call of a program that can be repeated, on its device or in eager, leaving no trace."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy
import torch

from explorer.execution.interpreter import evaluate, interpreter
from explorer.execution.plan import Plan
from explorer.execution.run import Executable, Run
from explorer.graph import Graph, Op, Sizes, Value
from explorer.graph.sizes import Resizer
from explorer.recording import host, torch_private
from explorer.recording.state import Snapshot
from explorer.recording.structure import by_path
from explorer.recording.tracing.python_op import PythonCall
from explorer.runtime.buffers import Buffer


@dataclass(frozen=True)
class Trial:
    executable: Executable
    graph: Graph  # as recorded, with today's names
    inputs: Sequence[Buffer]  # the call's tensors, then the program's state
    sizes: Sizes
    function: str = ""  # of opened MLIR, whose inputs may also be numbers

    def on_device(self, executable: Executable | None = None) -> list[torch.Tensor]:
        """Returns the outputs of the program's executable, or of another for the same inputs."""
        with self.same_rng(), torch_private.plain_eager():
            code = executable or self.executable
            run = Run(code, self.inputs, self.sizes, lambda: self.graph, function=self.function)
            outputs = run.execute()
            return [output.to_host() for output in outputs]

    def loaded(self, plan: Plan) -> Executable:
        constants = dict(zip(plan.inputs, self.inputs, strict=True))
        return Executable.load(plan, self.executable.device).with_constants(constants)

    def given(self) -> dict[Value, torch.Tensor]:
        with torch_private.plain_eager():
            return {
                x: data.to_host() for x, data in zip(self.graph.inputs, self.inputs, strict=True)
            }

    def in_eager(self) -> tuple[dict[Value, torch.Tensor], dict[Any, int]]:
        """Runs the recorded ops in eager PyTorch, and returns every value and each symbol's
        size."""
        tensors, sizes = self.given(), dict(self.sizes)
        with self.same_rng():
            evaluate(self.graph.ops, tensors, sizes)
        return tensors, sizes

    def eager_replay(self, note: Callable[[Op, float], None]) -> Callable[[], None]:
        """Returns a function that runs the recorded ops at eager's speed, and times each."""
        resizer = Resizer.to(self.sizes)  # eager spends no time on symbolic sizes
        run = interpreter([*map(resizer.op, self.graph.ops)], kept=(), note_seconds=note)
        given = {resizer.leaf(value): tensor for value, tensor in self.given().items()}
        return lambda: run(dict(given), dict(self.sizes))

    def same_rng(self) -> contextlib.AbstractContextManager[None]:
        return same_rng(self.graph)


@contextlib.contextmanager
def same_rng(graph: Graph) -> Iterator[None]:
    """Puts back every generator that an op may use, and the state of Python ops."""
    states = [(x, x.get_state()) for x in host.generators_of(graph.ops)]
    calls = [op.target for op in graph.ops if isinstance(op.target, PythonCall)]
    reached = [[x.function, *(part for _, part in by_path(x.structure, ""))] for x in calls]
    try:
        with Snapshot({"": [random, numpy.random, reached]}).restoring():
            yield
    finally:
        for generator, state in states:
            generator.set_state(state)
