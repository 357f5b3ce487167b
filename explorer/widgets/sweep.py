"""Starts a sweep, and shows its progress in a notebook."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from explorer.analysis.tables import escaped
from explorer.api.computation import trace
from explorer.api.sweeps import Sweep, verdict_and_time
from explorer.errors import ExplorerError
from explorer.language.kernel import Kernel
from explorer.runtime.devices import Device, open_device

Judge = Callable[[Any], tuple[str, float | None]]


def sweep(subject: Any, /, *args: Any, device: str | Device | None = None, **kwargs: Any) -> Sweep:
    """Verifies and times each combination of the parameters' values on the inputs.

    `sweep(computation, schedule, parameters, *inputs)` compiles a computation or opened MLIR with
    `schedule(**values)`, by default for `mlir-jit`. `sweep(kernel, parameters, *inputs)` compiles
    a kernel with those compile-time parameters.
    """
    if isinstance(subject, Kernel) and args:
        (parameters, *inputs), variant_for = args, subject.with_parameters
        subject.bind(
            tuple(inputs), {**kwargs, **(parameters if isinstance(parameters, Mapping) else {})}
        )
        judge = _kernel_judge(open_device(device or subject.device), inputs, kwargs)
    elif (
        hasattr(subject, "lower") and hasattr(subject, "compile") and args[1:] and callable(args[0])
    ):
        variant_for, parameters, *inputs = args
        judge = _schedule_judge(subject, open_device(device or "mlir-jit"), inputs, kwargs)
    else:
        raise ExplorerError(
            "sweep() takes a computation or opened MLIR, a function that gives a schedule, a dict "
            "of its parameters' values, and then the inputs. For a kernel, leave out the function."
        )
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    started = (_ShownSweep if hasattr(shell, "kernel") else Sweep)(variant_for, parameters, judge)
    started.start()
    return started


def _schedule_judge(subject: Any, device: Device, inputs: Sequence[Any], kwargs: Any) -> Judge:
    if recording := getattr(subject, "recording", None):
        recording.signature.match(tuple(inputs), kwargs)
    return lambda x: verdict_and_time(subject.compile(device, schedule=x), inputs, kwargs)


def _kernel_judge(device: Device, inputs: Sequence[Any], kwargs: Any) -> Judge:
    return lambda x: verdict_and_time(trace(x, *inputs, **kwargs).compile(device), inputs, kwargs)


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
