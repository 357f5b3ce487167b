"""Makes a call's effects happen together or not at all, whenever an interrupt comes."""

from __future__ import annotations

from typing import Any

from explorer.execution.plan import Plan
from explorer.processes.interrupts import DeferredInterrupts
from explorer.recording import host


class Transaction(DeferredInterrupts):
    """The block around one call. Before its first write, the call has to `defer()` interrupts.

    Until then it has only drawn random numbers, so if it raises, the generators are put back.
    """

    def __init__(self, plan: Plan) -> None:
        generators = host.generators_of(plan.random_ops) if plan.random_ops else ()
        self._states = [(generator, generator.get_state()) for generator in generators]

    def undo_draws(self) -> None:
        for generator, state in self._states:
            generator.set_state(state)

    def __exit__(self, *error: Any) -> None:
        try:
            if error[0] is not None:
                self.undo_draws()
        finally:
            super().__exit__(*error)
