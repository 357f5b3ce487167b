"""The stages of a program, in order."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from explorer.analysis.ir.program_ir import ProgramIr
from explorer.analysis.ir.stage_ir import StageIr
from explorer.analysis.kernels.dispatches import Dispatches
from explorer.analysis.tables import Table, Tabular
from explorer.api.stage import Stage, commands
from explorer.compiler.toolchain import ATEN, ONNX, StageSpec
from explorer.errors import ExplorerError


class NoSuchStage(ExplorerError, KeyError):
    def __str__(self) -> str:
        return str(self.args[0])


class Stages(Tabular, Mapping[str, Stage]):
    """A program's stages by name. Nothing is compiled or parsed until a stage is read."""

    def __init__(
        self,
        program: ProgramIr,
        specs: Sequence[StageSpec],
        compile: Callable[..., Any],
        draw: Callable[..., Any] | None = None,
    ) -> None:
        """`compile` makes a program from a stage, and `draw` draws the recorded graph."""
        self._program = program
        self._stages: dict[str, Stage] = {}
        for spec in specs:
            # Opened MLIR takes the place of the torch stage.
            parent = self._stages.get(spec.parent) or next(iter(self._stages.values()), None)
            parent, own_draw = (None, draw) if spec in (ONNX, ATEN) else (parent, None)
            self._stages[spec.name] = Stage(StageIr(spec, program), compile, parent, own_draw)

    def __getitem__(self, name: str) -> Stage:
        if name not in self._stages:
            raise NoSuchStage(f"There is no stage {name!r}. This program has {', '.join(self)}.")
        return self._stages[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._stages)

    def __len__(self) -> int:
        return len(self._stages)

    @property
    def command(self) -> str:
        """The commands that compile the program, one for each compiled segment."""
        return commands(self._program, None)

    def lines(self, **query: Any) -> dict[str, list[int]]:
        """Returns `Stage.lines` at every stage."""
        return {name: stage.lines(**query) for name, stage in self.items()}

    @functools.cached_property
    def dispatches(self) -> Dispatches:
        return Dispatches(self._program)

    def table(self) -> Table:
        return Table("Stages", ("stage", "purpose"), [(x.name, x.purpose) for x in self.values()])
