"""Starts a sweep, and shows its progress in a notebook."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from explorer.analysis.tables import escaped
from explorer.api.sweeps import Sweep, verdict_and_time
from explorer.errors import ExplorerError
from explorer.runtime.devices import Device, open_device


def sweep(
    subject: Any,
    schedule: Callable[..., Any],
    parameters: Mapping[str, Iterable[Any]],
    /,
    *args: Any,
    device: str | Device = "mlir-jit",
    **kwargs: Any,
) -> Sweep:
    """Compiles a computation or opened MLIR with `schedule(**values)` for each combination of the
    `parameters`' values, and verifies and times it on the inputs."""
    if not (hasattr(subject, "lower") and hasattr(subject, "compile") and callable(schedule)):
        raise ExplorerError(
            "sweep() takes a computation or opened MLIR, a function that gives a schedule, a dict "
            "of its parameters' values, and then the inputs."
        )
    opened = open_device(device)
    if recording := getattr(subject, "recording", None):
        recording.signature.match(args, kwargs)

    def judge(given: Any) -> tuple[str, float | None]:
        return verdict_and_time(subject.compile(opened, schedule=given), args, kwargs)

    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    started = (_ShownSweep if hasattr(shell, "kernel") else Sweep)(schedule, parameters, judge)
    started.start()
    return started


class _ShownSweep(Sweep):
    """Some kernels hear of a click only between cells, which is why a sweep holds none up."""

    def start(self) -> None:
        import ipywidgets
        from IPython.display import display

        bar = ipywidgets.IntProgress(max=len(self.points))
        cancel, results = ipywidgets.Button(description="Cancel"), ipywidgets.HTML()
        controls = ipywidgets.HBox([bar, cancel])
        cancel.on_click(lambda _: self.cancel())

        def show() -> None:
            bar.value, plot = len(self.so_far), self.is_finished and self.plot_so_far()
            failure = f"<pre>{escaped(repr(self.failure))}</pre>" if self.failure else ""
            html = self.table_so_far().html() + failure + (plot.to_svg() if plot else "")
            results.value = (
                f'<div class="jp-RenderedHTMLCommon" style="line-height:1.3">{html}</div>'
            )
            controls.layout.display = "none" if self.is_finished else None

        self.on_progress = show
        show()
        display(ipywidgets.VBox([controls, results]))
        super().start()

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        if not self.is_finished:
            return {"text/plain": "The sweep goes on in the background.", "text/html": ""}
        return {"text/plain": repr(self), "text/html": self._repr_html_()}
