"""The interface between a program and what it was compiled from."""

from __future__ import annotations

import abc
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from explorer.analysis.ir.program_ir import ProgramIr, SegmentIr
from explorer.analysis.numerics.edit_bisection import EditHistory
from explorer.compiler.toolchain import StageSpec
from explorer.execution.plan import HostSegment, Plan
from explorer.execution.run import Executable
from explorer.graph import Graph, Sizes
from explorer.recording.tracing.trace import Recording
from explorer.runtime.buffers import Buffer

if TYPE_CHECKING:
    from explorer.drawing import Figure


class BoundCall(NamedTuple):
    """A call's arguments, checked against the signature and flattened."""

    values: Sequence[Any]  # tensors; opened MLIR also takes numbers
    sizes: Sizes  # of the dynamic dimensions
    function: str = ""  # the function of opened MLIR that takes the values


class Baseline(NamedTuple):
    """A function that gives the expected results, and its name in a verification."""

    label: str
    function: Callable[..., Any]


class Unit(abc.ABC):
    """A compilation unit: a recorded graph, or opened MLIR.

    It holds all that depends on where the code came from, so one `Lowered` and one `Program`
    serve both kinds.
    """

    recording: Recording  # for opened MLIR, only the table of sources and the weights
    first_stages: Sequence[StageSpec]  # that come before the toolchain's
    defaults_to_examples = False  # whether a check or a timing with no inputs makes some up

    # Reading

    @abc.abstractmethod
    def planned_graph(self, plan: Plan) -> Graph:
        """Returns the graph, with the current names and the tier that the plan gives each op."""

    @abc.abstractmethod
    def program_ir(self, plan: Plan, parts: Sequence[SegmentIr | HostSegment]) -> ProgramIr:
        """Returns what the stages of this plan are read from."""

    @abc.abstractmethod
    def draw_graph(
        self, graph: Graph, dispatches: Callable[[], Iterable[Any]] | None = None, /, **options: Any
    ) -> Figure:
        """Draws the unit. `graph` is its own graph, or a `planned_graph`."""

    @abc.abstractmethod
    def input_names(self) -> list[str]: ...

    @abc.abstractmethod
    def output_names(self) -> list[str]: ...

    # Calling

    @abc.abstractmethod
    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> BoundCall:
        """Checks a call against the signature. Raises `GuardError`."""

    @abc.abstractmethod
    def result(
        self, outputs: Sequence[Buffer], sizes: Sizes, targets: Mapping[str, Any] | None,
        as_tensor: Callable[[Buffer], Any] = Buffer.copy,
    ) -> Any:  # fmt: skip
        """Builds what a call returns, and updates the caller's containers in `targets`."""

    @abc.abstractmethod
    def example_inputs(self) -> list[Any]:
        """Returns random arguments that the signature admits, the same each time."""

    # Verifying

    def baseline(self, code: Executable) -> Baseline | None:
        """Returns what `verify` compares with, or None for eager PyTorch, op by op."""
        return None

    def with_own_edits(self, history: EditHistory, code: Executable) -> EditHistory:
        """Puts the edits that were made before the unit was compiled ahead of `history`."""
        return history
