"""The stages of a program, in order."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from explorer.analysis.ir.segment_ir import Build
from explorer.analysis.kernels.dispatches import Dispatches
from explorer.analysis.tables import Table, Tabular
from explorer.api.stage import Compile, Stage
from explorer.errors import ExplorerError
from explorer.runtime.devices import Device

_IREE = ("linalg", "flow", "stream", "hal", "vm")
_AFTER_TORCH = {"iree": _IREE, "upstream": ("linalg", "bufferized", "loops", "llvm")}


class NoSuchStage(ExplorerError, KeyError):
    def __str__(self) -> str:
        return str(self.args[0])


def stage_names(device: Device) -> tuple[str, ...]:
    return ("aten", "torch", *_AFTER_TORCH[device.target.toolchain], *device.target.code_stages)


class Stages(Tabular, Mapping[str, Stage]):
    """Nothing is compiled or read until a stage's contents are asked for."""

    def __init__(
        self,
        build: Build,
        names: Sequence[str],
        compile: Compile,
        draw: Callable[..., Any] | None = None,
    ) -> None:
        """`draw` draws the recorded graph."""
        self._build, self._draw = build, draw
        self._stages = {name: Stage(name, build, compile, self) for name in names}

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
        return list(self.values())[-1]._commands(None)

    def lines(self, **query: Any) -> dict[str, list[int]]:
        """`Stage.lines` at every stage."""
        return {name: stage.lines(**query) for name, stage in self.items()}

    @functools.cached_property
    def _dispatches(self) -> Dispatches:
        stage = self["flow" if "flow" in self else "bufferized"]
        return Dispatches(self._build, lambda: (stage.graph, stage._page, stage._listings))

    def _table(self) -> Table:
        return Table("Stages", ("stage", "purpose"), [(x.name, x.purpose) for x in self.values()])
