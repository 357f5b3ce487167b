"""A computation or opened MLIR, compiled for a target and loaded on no device."""

from __future__ import annotations

from typing import Any

from explorer.api.compiled import Compiled
from explorer.api.program import Program
from explorer.api.stage import Stage
from explorer.execution.run import Executable
from explorer.runtime.devices import Device, open_device


class Lowered(Compiled):
    """Compiled code that has a Program's stages, dispatches and figures, and needs no hardware."""

    def load(self, device: str | Device | None = None) -> Program:
        """Loads the code on a device; by default, the one that has the target's name."""
        self.require_runs_on(opened := open_device(device or self.target.name))
        return Program(self.unit, Executable.load(self.plan, opened))

    def resumed(self, stage: Stage, device: str | Device | None = None, **options: Any) -> Program:
        return self.load(device).resumed(stage, **options)

    def __repr__(self) -> str:
        return f"<Lowered for {self.target.name}: {self._summary}>"
