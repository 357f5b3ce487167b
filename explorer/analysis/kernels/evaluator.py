"""Evaluates the integers and shapes in MLIR, and counts how often its loops run each op.

An induction variable is a NumPy array with an axis of its own, so a triangular loop or a bounds
check is counted exactly, and a loop whose body does not depend on it costs one multiplication.
None stands for whatever depends on the data.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy

from explorer.compiler import listing
from explorer.compiler.mlir_tools import bindings
from explorer.compiler.signatures import type_of
from explorer.lowering.syntax import MlirType

Integer = Any  # an int, an array of them with one axis for each enclosing loop, or None
Shape = tuple[Integer, ...]
Range = tuple[Integer, Integer, Integer]  # start, stop, step

_MOST_POINTS = 2**24  # in one array
_DYNAMIC = -(2**63)  # in a list of static sizes, stands for the next operand
_PREDICATES = (operator.eq, operator.ne, *(operator.lt, operator.le, operator.gt, operator.ge) * 2)
_DYNAMIC_SIZES_FROM = {  # the first operand that gives a dynamic size of the result
    **dict.fromkeys(("tensor.empty", "memref.alloc", "memref.alloca"), 0),
    **dict.fromkeys(("tensor.expand_shape", "memref.expand_shape", "tensor.splat"), 1),
    **dict.fromkeys(("flow.dispatch.tie_shape", "flow.tensor.tie_shape"), 1),
    "stream.binding.subspan": 2,
}
_PASS_THROUGH = (
    *("util.assume.int", "util.optimization_barrier", "iree_tensor_ext.dispatch.workload.ordinal"),
    *("tensor.cast", "memref.cast", "memref.assume_alignment", "tensor.bitcast"),
)
_CASTS = ("index_cast", "index_castui", "extsi", "extui", "trunci")
_IDS = {
    **dict.fromkeys(("gpu.block_id", "stream.dispatch.workgroup.id"), "workgroup_id"),
    **dict.fromkeys(("gpu.grid_dim", "stream.dispatch.workgroup.count"), "workgroup_count"),
    **dict.fromkeys(("gpu.block_dim", "stream.dispatch.workgroup.size"), "thread_count"),
    "gpu.thread_id": "thread_id",
}


def ceil_div(a: Any, b: Any) -> Any:
    return -(-a // b)


def _truncating_div(a: Any, b: Any) -> Any:
    return abs(a) // abs(b) * numpy.sign(a) * numpy.sign(b)


_ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{"addi": operator.add, "subi": operator.sub, "muli": operator.mul},
    **{"andi": operator.and_, "ori": operator.or_, "xori": operator.xor},
    **{"shli": operator.lshift, "shrui": operator.rshift, "shrsi": operator.rshift},
    **{"divui": operator.floordiv, "floordivsi": operator.floordiv, "divsi": _truncating_div},
    **{"remui": operator.mod, "remsi": numpy.fmod, "ceildivsi": ceil_div, "ceildivui": ceil_div},
    **dict.fromkeys(("minsi", "minui"), numpy.minimum),
    **dict.fromkeys(("maxsi", "maxui"), numpy.maximum),
    "select": numpy.where,
}
_AFFINE = {
    **{"AffineAddExpr": operator.add, "AffineMulExpr": operator.mul, "AffineModExpr": operator.mod},
    **{"AffineFloorDivExpr": operator.floordiv, "AffineCeilDivExpr": ceil_div},
}


def apply(function: Callable[..., Any], *operands: Integer) -> Integer:
    """Returns None if an operand is unknown, or if the result would be too large to hold."""
    if any(x is None for x in operands):
        return None
    shapes = [x.shape for x in operands if isinstance(x, numpy.ndarray)]
    if shapes and math.prod(numpy.broadcast_shapes(*shapes)) > _MOST_POINTS:
        return None
    try:
        with numpy.errstate(all="ignore"):
            result = function(*operands)
    except (ZeroDivisionError, OverflowError, ValueError):
        return None
    return result if numpy.ndim(result) else int(result)


def multiply(*factors: Integer) -> Integer:
    """Zero times an unknown is zero."""
    if any(type(x) is int and x == 0 for x in factors):
        return 0
    return functools.reduce(functools.partial(apply, operator.mul), factors, 1)


def add(*terms: Integer) -> Integer:
    return functools.reduce(functools.partial(apply, operator.add), terms, 0)


def producer(value: Any) -> Any:
    """Returns the op that defines a value, or None for a block's argument."""
    return getattr(value.owner, "operation", None)


def operand_groups(operation: Any) -> list[list[Any]]:
    operands = iter(operation.operands)
    return [[next(operands) for _ in range(n)] for n in operation.attributes["operandSegmentSizes"]]


class Evaluator:
    """Knows the values of one function, given its arguments."""

    def __init__(self, function: Any = None, arguments: Sequence[Integer | Shape] = ()) -> None:
        """Each argument is an integer or a tensor's shape. `function` is any op with a body."""
        self._integers: dict[Any, Integer] = {}
        self._shapes: dict[Any, Shape] = {}
        self._ids: dict[tuple[str, int], Integer] = {}
        self._depth = 0  # of the loops around the op that is being counted
        self._callers: tuple[str, ...] = ()
        parameters = listing.body_of(function).arguments if function is not None else ()
        for parameter, given in zip(parameters, arguments, strict=False):
            (self._shapes if isinstance(given, tuple) else self._integers)[parameter] = given

    def integer(self, value: Any) -> Integer:
        known, pending = self._integers, [value]  # no recursion: a sum of sizes can be very long
        while pending:
            if (top := pending[-1]) in known:
                pending.pop()
                continue
            op = producer(top)
            is_arithmetic = op is not None and op.name.startswith(("arith.", "affine.", "util.a"))
            if missing := [x for x in (op.operands if is_arithmetic else ()) if x not in known]:
                pending += missing
            else:
                known[top] = None if op is None else self._computed(op, top)
        return known[value]

    def shape(self, value: Any) -> Shape:
        if value not in self._shapes:
            static = inner_type(value).shape or ()
            dynamic = iter(self._dynamic_sizes(value, static) if None in static else ())
            self._shapes[value] = tuple(next(dynamic, None) if x is None else x for x in static)
        return self._shapes[value]

    def numel(self, value: Any) -> Integer:
        return multiply(*self.shape(value))

    def count(self, operation: Any, leaf: Callable[[Evaluator, Any], Integer]) -> Integer:
        """Sums `leaf` over each run of the ops in `operation`, following loops and branches."""
        name, blocks = operation.name, listing.blocks_of(operation)

        def body(number: int = 0) -> Integer:
            inner = listing.children(operation)
            if len(blocks) > 1:
                inner = [x for x in inner if x.block == blocks[number]]
            return add(*(self.count(x, leaf) for x in inner)) if number < len(blocks) else 0

        if ranges := self._ranges(operation):
            variables = list(blocks[0].arguments)[: len(ranges)]
            return self._repeated(self._integers, list(zip(variables, ranges, strict=True)), body)
        if name == "scf.if":
            taken, other = body(0), body(1)
            if type(taken) is int and type(other) is int and taken == other:
                return taken
            return apply(numpy.where, self.integer(operation.operands[0]), taken, other)
        if name in ("func.call", "util.call"):
            return self._call(operation, leaf)
        if not blocks or name.startswith(("linalg.", "iree_linalg_ext.", "tensor.")):
            return leaf(self, operation)
        if len(blocks) == 1 and name != "affine.if":
            return body()
        # A while loop, a switch or unstructured branches.
        return multiply(None, add(*map(body, range(len(blocks)))))

    def count_grid(
        self, function: Any, leaf: Callable[[Evaluator, Any], Integer], workgroups: Shape,
        threads: Shape,
    ) -> Integer:  # fmt: skip
        """Sums `leaf` over a kernel's ops, for every thread of every workgroup."""
        loops = []
        for kind, counts in (("workgroup", workgroups), ("thread", threads)):
            for axis, count in enumerate((*counts, 1, 1, 1)[:3]):
                self._ids[f"{kind}_count", axis] = count
                loops.append(((f"{kind}_id", axis), (0, count, 1)))
        return self._repeated(self._ids, loops, lambda: self.count(function, leaf))

    def _repeated(
        self, scope: dict[Any, Integer], loops: Sequence[tuple[Any, Range]],
        body: Callable[[], Integer],
    ) -> Integer:  # fmt: skip
        """Sums `body` over nested loops, whose induction variables are kept in `scope`."""
        if not loops:
            return body()
        (variable, (start, stop, step)), depth = loops[0], self._depth
        trips = apply(lambda a, b, c: numpy.maximum(ceil_div(b - a, c), 0), start, stop, step)
        steps = None
        if trips is not None and (most := int(numpy.max(trips))) <= _MOST_POINTS:
            steps = numpy.arange(max(most, 1)).reshape(-1, *[1] * depth)
        scope[variable] = add(start, multiply(steps, step))
        self._depth += 1
        each = self._repeated(scope, loops[1:], body)
        self._depth = depth
        if numpy.ndim(each) <= depth:  # every iteration does the same
            return multiply(trips, each)
        return apply(lambda n, i, x: numpy.where(i < n, x, 0).sum(0), trips, steps, each)

    def _ranges(self, loop: Any) -> list[Range]:
        """Returns the range of each induction variable, and none if the op is no counted loop."""
        if loop.name == "scf.for":
            start, stop, step = map(self.integer, list(loop.operands)[:3])
            return [(start, stop, step)]
        if loop.name not in ("scf.parallel", "scf.forall", "affine.for"):
            return []
        given = [[self.integer(x) for x in group] for group in operand_groups(loop)[:3]]
        if loop.name == "affine.for":
            lower = _affine(loop.attributes["lowerBoundMap"], given[0], numpy.maximum)
            upper = _affine(loop.attributes["upperBoundMap"], given[1], numpy.minimum)
            return [(lower, upper, loop.attributes["step"].value)]
        if loop.name == "scf.forall":
            static = (loop.attributes[f"static{x}"] for x in ("LowerBound", "UpperBound", "Step"))
            given = list(map(_merged, static, given))
        return list(zip(*given, strict=True))

    def _call(self, call: Any, leaf: Callable[[Evaluator, Any], Integer]) -> Integer:
        name, module = call.attributes["callee"].value, call.parent
        while module.name != "builtin.module":
            module = module.parent
        callee = next((x for x in listing.children(module) if listing.symbol_of(x) == name), None)
        if callee is None or not listing.blocks_of(callee) or name in self._callers:
            return leaf(self, call)
        given = [self.shape(x) if type_of(x).shape else self.integer(x) for x in call.operands]
        inner = Evaluator(callee, given)
        inner._ids, inner._depth, inner._callers = self._ids, self._depth, (*self._callers, name)
        return inner.count(callee, leaf)

    def _computed(self, op: Any, result: Any) -> Integer:
        dialect, _, name = op.name.partition(".")
        if op.name in _PASS_THROUGH:
            return self.integer(op.operands[list(op.results).index(result)])
        if kind := _IDS.get(op.name.replace("flow.", "stream.")):
            axis = op.attributes["dimension"]
            number = axis.value if dialect != "gpu" else "xyz".index(str(axis)[-2])
            return self._ids.get((kind, number))
        if op.name == "hal.buffer_view.dim":
            shape = self._shapes.get(op.operands[0])
            return shape[op.attributes["index"].value] if shape else None
        if op.name in ("tensor.dim", "memref.dim"):
            axis = self.integer(op.operands[1])
            return self.shape(op.operands[0])[axis] if type(axis) is int else None
        if dialect not in ("arith", "affine", "util") or "<" in (type_name := str(result.type)):
            return None
        operands = [self.integer(x) for x in op.operands]
        if op.name == "arith.constant":
            value = getattr(op.attributes["value"], "value", None)
            return int(value) if isinstance(value, int) else None
        if op.name in ("affine.apply", "affine.min", "affine.max"):
            combine = numpy.minimum if name == "min" else numpy.maximum
            return _affine(op.attributes["map"], operands, combine)
        if op.name == "util.align":
            return apply(lambda size, unit: ceil_div(size, unit) * unit, *operands)
        if name == "cmpi":
            return apply(_comparison(op.attributes["predicate"].value), *operands)
        if name in _CASTS:
            # The host passes a 64-bit size to a kernel as two unsigned halves.
            is_half = "i32" in (type_name, str(op.operands[0].type)) and name[-2:] in ("ui", "ci")
            return apply(lambda x: x % 2**32 if is_half else x * 1, *operands)
        return apply(_ARITHMETIC[name], *operands) if name in _ARITHMETIC else None

    def _dynamic_sizes(self, value: Any, static: Shape) -> list[Integer]:
        if (op := producer(value)) is None:
            return []
        if op.name in _DYNAMIC_SIZES_FROM:
            return [self.integer(x) for x in list(op.operands)[_DYNAMIC_SIZES_FROM[op.name] :]]
        if op.name.endswith((".extract_slice", ".subview", ".tensor.load", ".reinterpret_cast")):
            return [self.integer(x) for x in operand_groups(op)[-2]]
        if op.name.endswith(".collapse_shape"):
            source, groups = self.shape(op.operands[0]), op.attributes["reassociation"]
            shape = tuple(multiply(*(source[axis.value] for axis in group)) for group in groups)
        elif op.name in _PASS_THROUGH or op.name.endswith(".insert_slice"):
            shape = self.shape(op.operands[op.name.endswith(".insert_slice")])
        elif op.name.startswith(("linalg.", "iree_linalg_ext.", "scf.for")):
            # Destination-passing style: the last operands have the results' shapes.
            shape = self.shape(op.operands[list(op.results).index(value) - len(op.results)])
        else:
            return []
        pairs = zip(shape, static, strict=True) if len(shape) == len(static) else ()
        return [size for size, fixed in pairs if fixed is None]


def inner_type(value: Any) -> MlirType:
    """Returns a value's type, or that of the tensor inside a kernel's binding."""
    text = str(value.type)
    return MlirType.parse(text.partition(":")[2][:-1] if "dispatch.tensor<" in text else text)


def _merged(static: Any, dynamic: Sequence[Integer]) -> list[Integer]:
    rest = iter(dynamic)
    return [next(rest) if x == _DYNAMIC else x for x in static]


def _comparison(predicate: int) -> Callable[..., Any]:
    """An unsigned comparison takes a negative number for a very large one."""
    compare = _PREDICATES[predicate]
    return (lambda a, b: compare(a % 2**62, b % 2**62)) if predicate >= 6 else compare


def _affine(attribute: Any, operands: Sequence[Integer], combine: Callable[..., Any]) -> Integer:
    """Evaluates an affine map, and combines its results if it has several."""
    affine_map, ir = attribute.value, bindings()

    def evaluated(expression: Any) -> Integer:
        if isinstance(expression, ir.AffineConstantExpr):
            return expression.value
        if isinstance(expression, ir.AffineDimExpr):
            return operands[expression.position]
        if isinstance(expression, ir.AffineSymbolExpr):
            return operands[affine_map.n_dims + expression.position]
        function = _AFFINE[type(expression).__name__]
        return apply(function, evaluated(expression.lhs), evaluated(expression.rhs))

    return functools.reduce(functools.partial(apply, combine), map(evaluated, affine_map.results))
