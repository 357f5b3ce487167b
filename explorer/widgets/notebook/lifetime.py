"""Lets go of the widgets that a cell showed before it was run again.

ipywidgets holds each widget until it is closed, and IPython holds each cell's result. An explorer
holds a copy of its model's weights, so a session of edit and run would fill the memory.
"""

from __future__ import annotations

import gc
import weakref
from typing import Any

import anywidget
from IPython import get_ipython

_PILE = 3
_widgets: weakref.WeakSet[Transient] = weakref.WeakSet()
_survivors: weakref.WeakSet[Transient] = weakref.WeakSet()


class Transient(anywidget.AnyWidget):
    """Open only while a browser may need it. A closed one opens again when it is shown."""

    _is_wanted = False

    def __init__(self, **traits: Any) -> None:
        self._cell, self._execution = _running_cell()
        _close_replaced(self._cell, self._execution)
        _collect_if_piled_up()
        super().__init__(**traits)
        _widgets.add(self)

    @property
    def model_id(self) -> str:
        """Asked for when the widget is shown, or put in a layout."""
        if self.comm is None:
            self._is_wanted, self._model_id, self._view_count = True, None, 0
            self._cell, self._execution = _running_cell()
            _close_replaced(self._cell, self._execution)
            self.layout.open()
            self.open()
        return self.comm.comm_id

    def is_replaced_by(self, cell: str | None, execution: int) -> bool:
        return self._cell == cell and self._execution < execution and not self._view_count

    def open(self) -> None:
        if self._is_wanted:
            super().open()

    def close(self) -> None:
        super().close()
        self.__dict__.pop("_repr_mimebundle_", None)  # which closing hid
        if self.trait_has_value("layout"):
            self.layout.close()


def _collect_if_piled_up() -> None:
    """Widgets and traces are in cycles, and beside torch's many objects Python seldom looks for
    those. Looking takes a moment, so it waits for a few widgets that were not there last time."""
    if sum(widget.comm is None for widget in _widgets - _survivors) >= _PILE:
        gc.collect()
        _survivors.update(widget for widget in _widgets if widget.comm is None)


def _running_cell() -> tuple[str | None, int]:
    """Returns the cell's id, or its text if the front end sends none, and its execution count."""
    shell = get_ipython()
    if shell is None:
        return None, 0
    metadata = getattr(shell, "parent_header", {}).get("metadata", {})
    return metadata.get("cellId") or shell.user_ns.get("In", [""])[-1], shell.execution_count


def _close_replaced(cell: str | None, execution: int) -> None:
    for widget in list(_widgets):
        if widget.is_replaced_by(cell, execution):
            widget.close()
            _forget_as_a_result(widget)


def _forget_as_a_result(widget: Transient) -> None:
    shell = get_ipython()
    results = shell.history_manager.output_hist
    for number in [number for number, result in results.items() if result is widget]:
        del results[number]
        shell.del_var(f"_{number}", by_name=True)
