"""The cell magics `%%explore` and `%%mlir`."""

from __future__ import annotations

import ast
from typing import Any

from IPython.core.magic_arguments import argument, magic_arguments, parse_argstring
from IPython.display import clear_output, display

from explorer import lazy
from explorer.api.computation import Computation
from explorer.api.stage import Stage
from explorer.errors import ExplorerError
from explorer.lazy.backend import forget_graphs
from explorer.recording import exported
from explorer.recording.onnx import is_onnx
from explorer.runtime.devices import open_device
from explorer.target import registry
from explorer.widgets.explore import explore
from explorer.widgets.widget import Explorer

_name = argument("name", nargs="?", default="_view", help="the variable that gets the widget")
_OTHER_DEVICES = ("gpu", "mps", "rocm", "tpu", "xla", "xpu")  # that a user may expect us to have
_device = argument("-d", "--device", help="such as cpu or vulkan")


def register(shell: Any) -> None:
    @magic_arguments("%explore")
    @_name
    @_device
    def explore_cell(line: str, cell: str) -> Any:
        """Runs the cell, and shows each step that it took on the lazy device or through
        torch.compile. If it took none, it shows what its last line opened or exported."""
        options = _parse(explore_cell, line)
        lazy.initialize(options.device)
        forget_graphs()
        widget = shell.user_ns[options.name] = Explorer.following("the lazy device", from_one=True)
        display(widget)
        try:
            result = _execute(shell, f"# %%explore {line}\n{cell}")  # keeps the line numbers
            lazy.mark_step()
        finally:
            widget.stop_following()
        is_file = isinstance(result, Stage) or exported.is_exported(result) or is_onnx(result)
        is_file |= isinstance(result, Computation) and bool(result.recording.file)
        if widget.computation or not is_file:
            return result
        widget.close()
        clear_output()
        widget = shell.user_ns[options.name] = explore(result)
        widget.device = options.device or widget.device
        return widget

    @magic_arguments("%mlir")
    @_name
    @_device
    def mlir_cell(line: str, cell: str) -> None:
        """Opens the cell as MLIR, to edit, apply passes to, compile and run."""
        options = _parse(mlir_cell, line)
        text = f"// %%mlir {line}".rstrip() + f"\n{cell}"  # keeps the line numbers
        widget = shell.user_ns[options.name] = explore(text)
        widget.device = options.device or widget.device
        display(widget)
        if widget.error:  # so that Run All stops
            raise widget.error

    shell.register_magic_function(explore_cell, "cell", "explore")
    shell.register_magic_function(mlir_cell, "cell", "mlir")


def _execute(shell: Any, cell: str) -> Any:
    """Returns a cell's last value. `shell.run_cell` would hide an exception from Run All."""
    source = shell.transform_cell(cell)
    name = shell.compile.cache(source, shell.displayhook.prompt_count, raw_code=cell)
    tree = ast.parse(source, name)
    last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
    namespaces = (shell.user_global_ns, shell.user_ns)
    exec(shell.compile(tree, name, "exec"), *namespaces)
    if isinstance(last, ast.Expr):
        return eval(shell.compile(ast.Expression(last.value), name, "eval"), *namespaces)


def _parse(magic: Any, line: str) -> Any:
    options = parse_argstring(magic, line)
    word = options.name.lower().partition(":")[0]
    if not options.device and (registry.named(word) or word in _OTHER_DEVICES):
        options.name, options.device = "_view", options.name
    if options.device:
        open_device(options.device)  # a missing one is reported before the cell has any effect
    if not options.name.isidentifier():
        raise ExplorerError(f"{options.name!r} cannot name a variable.")
    return options
