"""Compiles a kernel's function to IR, for given types of arguments and given parameters."""

from __future__ import annotations

import inspect
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from explorer.errors import ExplorerError, KernelError
from explorer.graph import Frame, Source, TensorType, is_symbolic, leaves, map_leaves
from explorer.language import ir
from explorer.language.frontend import functions, python, tiles
from explorer.language.frontend.builder import Builder, Refusal
from explorer.language.frontend.interpreter import Interpreter
from explorer.language.frontend.memory import Tensor
from explorer.language.ir import KernelBlock, KernelBuffer, KernelIr, KernelValue

MAX_DYNAMIC_SIZE = 2**31 - 2**20  # so that an index a tile past the end still fits 32 bits
MAX_THREADS = 1024


@dataclass(frozen=True)
class Definition:
    """What `@explorer.kernel` was given."""

    function: Any
    reference: Callable[..., Any]
    grid: Any
    workgroup: Any
    is_checked: bool

    @property
    def frame(self) -> Frame:
        code = self.function.__code__
        return Frame.witnessed(code.co_filename, code.co_firstlineno, code.co_name)


@dataclass(frozen=True)
class Specialization:
    ir: KernelIr
    reads: Sequence[tuple[Callable[[], Any], Any]]

    def is_current(self) -> bool:
        """Returns whether the globals that the kernel read still have the same values."""
        return all(get() is value and python.is_immutable(value) for get, value in self.reads)


def sizes_of(args: Sequence[Any], results: Sequence[TensorType]) -> list[Any]:
    """Returns every number and size of a call, with `args` holding types for tensors."""
    return list(leaves(map_leaves(lambda x: getattr(x, "shape", x), (*args, *results))))


def keywords_for(function: Callable[..., Any], parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the compile-time parameters that a reference or a grid asks for by name."""
    try:
        own = inspect.signature(function).parameters
    except ValueError:  # a built-in function of PyTorch
        return {}
    takes_all = any(x.kind is x.VAR_KEYWORD for x in own.values())
    return {name: value for name, value in parameters.items() if takes_all or name in own}


def specialize(
    definition: Definition,
    args: Sequence[Any],
    results: Sequence[TensorType],
    parameters: Mapping[str, Any],
) -> Specialization:
    """`args` has a `TensorType` for each tensor."""
    types = [x for x in leaves((*args, *results)) if isinstance(x, TensorType)]
    default_float = ir.F64 if any(x.dtype == ir.F64 for x in types) else ir.F32
    builder, interpreter = Builder(definition.is_checked, default_float), Interpreter()
    try:
        with builder.active():
            found = _compiled(definition, builder, interpreter, args, results, parameters)
    except (Refusal, ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        stack = getattr(error, "kernel_stack", [definition.frame])
        reason = str(error) if isinstance(error, Refusal) else f"{type(error).__name__}: {error}"
        raise refusal(definition.function.__name__, reason, stack) from None
    return Specialization(found, interpreter.reads)


def refusal(name: str, reason: str, stack: Sequence[Frame]) -> ExplorerError:
    ending = "" if reason.endswith((".", "?")) else "."
    message = f"The kernel {name} cannot be compiled: {reason}{ending}\n{traceback_of(stack)}"
    return KernelError(message.rstrip(), stack[-1].line if stack else 0)


def traceback_of(stack: Sequence[Frame]) -> str:
    return "\n".join(Source((frame,)).excerpt() for frame in dict.fromkeys(stack))


def _compiled(
    definition: Definition, builder: Builder, interpreter: Interpreter, args: Sequence[Any],
    results: Sequence[TensorType], parameters: Mapping[str, Any],
) -> KernelIr:  # fmt: skip
    launch, every = builder.block, sizes_of(args, results)
    positions = {x: every.index(x) for x in every if is_symbolic(x)}
    dims = {x for type in leaves((*args, *results)) for x in getattr(type, "shape", ())}
    sizes = {
        size: tiles.define(
            "size", (), KernelValue(ir.INT, bounds=_size_bounds(size, size in dims)), index=index
        )
        for index, size in enumerate(positions)
    }
    names = _parameter_names(definition.function, len(args), len(results), parameters)

    def bound(leaf: Any, name: str, space: Literal["input", "result"]) -> Any:
        if not isinstance(leaf, TensorType):
            return sizes[leaf] if is_symbolic(leaf) else leaf
        functions.widened(leaf.dtype)
        shape = tuple(tiles.value_of(sizes.get(size, size)) for size in leaf.shape)
        builder.buffers.append(KernelBuffer(name, space, leaf.dtype, shape))
        return Tensor.of(builder.buffers[-1])

    inputs = [
        map_leaves(lambda x, name=name: bound(x, name, "input"), arg)  # type: ignore[misc]
        for arg, name in zip(args, names, strict=False)
    ]
    outputs = [
        bound(x, name, "result") for x, name in zip(results, names[len(args) :], strict=True)
    ]

    def axes(given: Any, what: str) -> list[Any]:
        if callable(given):
            keywords = keywords_for(given, parameters)
            try:
                inspect.signature(given).bind(*inputs, **keywords)
            except TypeError as error:
                listed = ", ".join(names[: len(inputs)])
                raise Refusal(f"{what}= must take all the inputs ({listed}): {error}") from None
            given = interpreter.call(given, inputs, keywords)
        counts = list(given) if isinstance(given, tuple | list) else [given]
        is_int = all(tiles.dtype_of(x) == ir.INT and not tiles.shape_of(x) for x in counts)
        if not 1 <= len(counts) <= 3 or not is_int:
            raise Refusal(f"{what}= must give from one to three ints. Use kl.ceil_div to divide")
        if any(tiles.bounds_of(x)[1] < 1 for x in counts) and 0 not in dims:
            raise Refusal(f"{what}= gives {tuple(counts)}, and each count must be at least 1")
        return [*counts, 1, 1][:3]

    builder.is_checked = False  # the host computes the grid, and cannot raise
    grid = [tiles.elementwise("max", x, 0) for x in axes(definition.grid, "grid")]
    x, y, z = workgroup = tuple(map(operator.index, axes(definition.workgroup, "workgroup")))
    if math.prod(workgroup) > MAX_THREADS:
        raise Refusal(f"a workgroup has at most {MAX_THREADS:,} threads, not {x * y * z:,}")
    if any(op.contains("load") for op in launch.ops):
        raise Refusal("the grid can depend on shapes, but not on a tensor's elements")
    launch.yields = [tiles.value_of(count) for count in grid]
    builder.is_checked, builder.grid, builder.workgroup = definition.is_checked, grid, workgroup
    with builder.inside(KernelBlock()) as body:
        call = dict(zip(names, [*inputs, *outputs], strict=True))
        if interpreter.call(definition.function, [], {**call, **parameters}) is not None:
            raise Refusal("a kernel returns nothing. It stores into its result parameters")
    needed = {size.value for size in sizes.values()}
    ir.without_dead_ops(body, needed)
    ir.without_dead_ops(launch, needed)
    name = definition.function.__name__
    parts = tuple(builder.buffers), tuple(positions.values()), launch, (x, y, z), body
    return KernelIr(name, definition.frame, *parts, definition.is_checked)


def _size_bounds(size: Any, is_dimension: bool) -> ir.Bounds:
    if not size.is_integer:
        raise Refusal("a float that is computed from a dynamic size cannot be an argument")
    return (1, MAX_DYNAMIC_SIZE) if is_dimension else ir.ANY_INT


def _parameter_names(
    function: Any, inputs: int, results: int, parameters: Mapping[str, Any]
) -> list[str]:
    """Returns the name of the function's parameter for each input and each result."""
    own = inspect.signature(function).parameters.values()
    names = [x.name for x in own if x.kind <= x.POSITIONAL_OR_KEYWORD and x.name not in parameters]
    if len(names) != inputs + results:
        raise Refusal(
            f"it was called with {inputs} arguments and its reference returns {results} "
            f"tensor{'s' * (results != 1)}, so it needs {inputs + results} positional parameters. "
            f"It has {len(names)}: {', '.join(names)}"
        )
    return names
