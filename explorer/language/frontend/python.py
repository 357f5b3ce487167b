"""What Python's own functions mean in a kernel, and where a function's source is."""

from __future__ import annotations

import ast
import functools
import linecache
import math
import operator
import sysconfig
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from explorer.language import ir
from explorer.language.frontend import functions, tiles
from explorer.language.frontend.builder import NeedsConstant, Refusal
from explorer.language.frontend.control_flow import Range, condition_of
from explorer.language.frontend.memory import Tensor
from explorer.language.frontend.tiles import Tile

_LANGUAGE = str(Path(__file__).parent)
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_PURE_MODULES = ("math", "operator", "_operator", "itertools", "functools", "_functools")
_PURE_BUILTINS = (
    *(abs, all, any, bool, dict, divmod, enumerate, filter, float, frozenset, getattr, hasattr),
    *(int, isinstance, len, list, map, max, min, pow, range, reversed, round, set, slice, sorted),
    *(str, sum, tuple, type, zip, torch.finfo, torch.iinfo),
)
_READING_METHODS = ("copy", "count", "index", "get", "keys", "values", "items")


def _extreme(name: str, is_better: Callable[..., Any]) -> Callable[..., Any]:
    """Python keeps the earlier of two values unless the later is better, so a NaN may be lost."""

    def pick(best: Any, other: Any) -> Any:
        if tiles.shape_of(best) or tiles.shape_of(other):
            raise Refusal(f"{name} compares scalars. For tiles, use kl.{name}imum or kl.{name}")
        if not tiles.common_dtype(best, other).is_floating_point:
            return tiles.elementwise(name, best, other)
        return tiles.select(is_better(other, best), other, best)

    return lambda *values: functools.reduce(pick, values[0] if len(values) == 1 else values)


def _length(x: Any) -> Any:
    return x.shape[0] if isinstance(x, Tensor) else x.length if isinstance(x, Range) else len(x)


def _logarithm(x: Any, base: Any = None) -> Any:
    return functions.log(x) if base is None else functions.log(x) / functions.log(base)


def _refuse_type_test(*_: Any) -> None:
    raise Refusal("a run-time value has no Python type. Compare its dtype")


_SAME_IN_MATH = "exp exp2 expm1 log2 log1p sqrt tanh erf sin cos tan isnan isinf"
# What takes a function's place when an argument is known only at run time.
AT_RUN_TIME: dict[Any, Callable[..., Any]] = {
    **{getattr(math, name): getattr(functions, name) for name in _SAME_IN_MATH.split()},
    math.log: _logarithm,
    math.log10: lambda x: functions.log(x) * (1 / math.log(10)),
    math.fabs: lambda x: abs(tiles.as_float(x)),
    math.pow: lambda x, y: tiles.as_float(x) ** y,
    math.fmod: lambda x, y: tiles.elementwise("rem", tiles.as_float(x), y),
    math.isfinite: lambda x: abs(x) < math.inf,
    math.floor: functools.partial(functions.rounded_to_int, "floor"),
    math.ceil: functools.partial(functions.rounded_to_int, "ceil"),
    round: functools.partial(functions.rounded_to_int, "roundeven"),
    **dict.fromkeys((int, math.trunc), functools.partial(functions.rounded_to_int, "")),
    float: tiles.as_float,
    bool: condition_of,
    min: _extreme("min", operator.lt),
    max: _extreme("max", operator.gt),
    any: lambda items: functools.reduce(operator.or_, map(condition_of, items)),
    all: lambda items: functools.reduce(operator.and_, map(condition_of, items)),
    len: _length,
    range: Range.of,
    reversed: lambda x: x.reversed() if isinstance(x, Range) else list(x)[::-1],
}


def is_run_time(x: Any) -> bool:
    if isinstance(x, tuple | list):
        return any(map(is_run_time, x))
    return isinstance(x, Tile | Tensor | Range)


def is_interpreted(function: Any) -> bool:
    """Returns whether a function is the user's, and so is compiled into the kernel."""
    if not isinstance(function, types.FunctionType):
        return False
    package, file = (function.__module__ or "").partition(".")[0], function.__code__.co_filename
    is_standard = file.startswith((_STANDARD_LIBRARY, "<frozen")) and "-packages" not in file
    return not (is_standard or file.startswith(_LANGUAGE) or package in ("torch", "numpy"))


def native(function: Any, args: tuple[Any, ...]) -> Callable[..., Any]:
    """Returns what to call, once and at compile time, for a function that is not the user's."""
    name = getattr(function, "__name__", type(function).__name__)
    if isinstance(function, Tile | Tensor) or not callable(function):
        raise Refusal(f"a {name} cannot be called")
    if function in (isinstance, type) and isinstance(args[0], Tile):
        _refuse_type_test()
    if function in AT_RUN_TIME and is_run_time(args):
        return AT_RUN_TIME[function]
    module, owner = getattr(function, "__module__", None) or "", getattr(function, "__self__", None)
    is_record = isinstance(function, type) and hasattr(function, "_fields")
    is_method = isinstance(owner, int | float | str | tuple | range | frozenset | list | dict | set)
    if module == "math" and any(isinstance(x, Tile) for x in args):
        reason = f"math.{name} takes only values that are known at compile time"
        raise NeedsConstant(reason, next(x.value for x in args if isinstance(x, Tile)))
    if function in _PURE_BUILTINS or module in _PURE_MODULES or is_record or is_method:
        return function
    if module.startswith("explorer.language."):
        return function
    if function is print:
        raise Refusal("a kernel cannot print. Store the value in a result, and simulate the kernel")
    ours = f" Use kl.{name}." if hasattr(functions, name) else ""
    raise Refusal(
        f"{name} cannot be called in a kernel.{ours} A kernel can call explorer.language, the math "
        "module, Python's built-in functions on numbers and sequences, and your own functions"
    )


def changed_container(function: Any) -> Any:
    """Returns the list, dict or set that calling this method may change, if any."""
    owner = getattr(function, "__self__", None)
    is_writer = isinstance(owner, list | dict | set) and function.__name__ not in _READING_METHODS
    return owner if is_writer else None


def is_immutable(x: Any) -> bool:
    """Returns whether nothing that a kernel reads from this object can change."""
    if isinstance(x, tuple | frozenset):
        return all(map(is_immutable, x))
    if isinstance(x, functools.partial):
        return is_immutable((x.func, x.args, tuple(x.keywords.values())))
    if isinstance(x, type):
        return x.__module__ == "builtins" or issubclass(x, tuple)
    plain = int | float | str | None | torch.dtype | ir.KernelValue | types.ModuleType | range
    return isinstance(x, plain | types.FunctionType | types.BuiltinFunctionType)


def definition_of(code: types.CodeType) -> ast.FunctionDef | ast.Lambda:
    """Returns a function's syntax tree, with the line numbers of its file."""
    if code not in _definitions:
        lines = linecache.getlines(code.co_filename)
        found = [x for x in _functions_in("".join(lines)) if _defines(x, code)]
        if not found:
            raise Refusal(
                f"the source of {code.co_name} cannot be found. Define it in a notebook cell or a "
                "file, and if that file has changed, import it again"
            )
        _definitions[code] = found[-1]  # the innermost
    return _definitions[code]


_definitions: dict[types.CodeType, ast.FunctionDef | ast.Lambda] = {}


@functools.lru_cache(maxsize=32)
def _functions_in(source: str) -> list[ast.FunctionDef | ast.Lambda]:
    flags = ast.PyCF_ONLY_AST | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    try:
        tree: Any = compile(source, "", "exec", flags)
    except SyntaxError:
        return []
    return [x for x in ast.walk(tree) if isinstance(x, ast.FunctionDef | ast.Lambda)]


def _defines(node: ast.FunctionDef | ast.Lambda, code: types.CodeType) -> bool:
    if isinstance(node, ast.FunctionDef):
        first = min([node.lineno, *(x.lineno for x in node.decorator_list)])
        return (node.name, first) == (code.co_name, code.co_firstlineno)
    start = node.body.lineno, node.body.col_offset
    end = node.body.end_lineno or 0, node.body.end_col_offset or 0
    spans = [((a, c), (b, d)) for a, b, c, d in code.co_positions() if d and (a, c) >= start]
    is_inside = all(start <= first and last <= end for first, last in spans)  # type: ignore[operator]
    covers = any(span == (start, end) for span in spans) or not spans
    return (code.co_name, code.co_firstlineno) == ("<lambda>", node.lineno) and is_inside and covers
