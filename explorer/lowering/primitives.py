"""The few ops that we emit in IREE's own dialects, because torch-mlir's lowering fails."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from explorer.graph import Op, TensorType
from explorer.lowering.operands import Operand, Operands
from explorer.lowering.syntax import MlirType, builtin_type, float_literal, signless

_COMBINERS = {  # for floats, and for integers
    "sum": ("addf", "addi"),
    "prod": ("mulf", "muli"),
    "amax": ("maximumf", "maxsi"),
    "amin": ("minimumf", "minsi"),
}


@dataclass(frozen=True)
class Primitive:
    name: str
    operation: Callable[[BuiltinCall], str]  # whose first result is the op's
    results: int = 1

    def print_call(self, op: Op, operands: Operands) -> list[str]:
        id, *_ = operands.define(self.operation(BuiltinCall(op, operands)), self.results)
        return [operands.from_builtin(id, op.results[0].type)]


class BuiltinCall:
    """One op, with its tensors and its result in builtin types."""

    def __init__(self, op: Op, operands: Operands) -> None:
        self.args, self.operands, self.type = op.args, operands, op.results[0].type
        self.result, self.element = builtin_type(self.type), signless(self.type.dtype)
        self.tensors = [
            (operands.to_builtin(operands.ids[x], x.type), builtin_type(x.type))
            for x in op.operands
        ]

    def define(self, operation: str) -> str:
        return self.operands.define(operation)[0]

    def integer(self, size: object) -> str:
        return self.define(f"torch_c.to_i64 {self.operands.of(size)[0]}")

    def index(self, size: object) -> str:
        return self.define(f"arith.index_cast {self.integer(size)} : i64 to index")

    def dynamic_sizes(self, type: TensorType) -> str:
        return ", ".join(self.index(dim) for dim in type.shape if not isinstance(dim, int))

    def sized(self, type: TensorType) -> str:
        """Returns the type with its dynamic sizes, in the flow dialect's syntax."""
        return builtin_type(type) + ("" if type.is_static else f"{{{self.dynamic_sizes(type)}}}")

    def empty(self, type: TensorType) -> str:
        return self.define(f"tensor.empty({self.dynamic_sizes(type)}) : {builtin_type(type)}")

    def combined(self, how: str, a: str, b: str) -> str:
        name = _COMBINERS[how][not self.type.dtype.is_floating_point]
        return f"%x = arith.{name} {a}, {b} : {self.element}"

    def generic(
        self, ins: dict[str, tuple[Operand, str]], loops: str, kept: str, *body: str, how: str = ""
    ) -> str:
        """Returns a `linalg.generic` that yields `%x`. `ins` maps each name in the body to its
        tensor and indices. The `loops` that are not `kept` reduce into `%old`."""
        out, result, element = self.empty(self.type), self.result, self.element
        if how:
            neutral = neutral_element(how, self.type.dtype)
            spelled = float_literal(neutral, self.type.dtype) if type(neutral) is float else neutral
            start = self.operands.constant(f"{how}_start", f"arith.constant {spelled} : {element}")
            fill = f"linalg.fill ins({start} : {element}) outs({out} : {result}) -> {result}"
            out = self.define(fill)
        indices = [*(at for _, at in ins.values()), kept]
        maps = ", ".join(f"affine_map<({loops}) -> ({at})>" for at in indices)
        kinds = ['"parallel"' if x in _split(kept) else '"reduction"' for x in _split(loops)]
        elements = (f"%{name}: {MlirType.parse(x[1]).element}" for name, (x, _) in ins.items())
        lines = " ".join(line + self.operands.location for line in body)
        return (
            f"linalg.generic {{indexing_maps = [{maps}], iterator_types = [{', '.join(kinds)}]}} "
            f"ins({_listed([x for x, _ in ins.values()])}) outs({out} : {result}) {{ "
            f"^bb0({', '.join(elements)}, %old: {element}): {lines} "
            f"linalg.yield %x : {element} }} -> {result}"
        )


def _split(loops: str) -> list[str]:
    return loops.replace(",", " ").split()


def _listed(tensors: Sequence[Operand]) -> str:
    return " : ".join(", ".join(column) for column in zip(*tensors, strict=True))


def neutral_element(how: str, dtype: torch.dtype) -> float:
    if dtype.is_floating_point:
        return {"sum": 0.0, "prod": 1.0, "amax": -math.inf, "amin": math.inf}[how]
    limits = torch.iinfo(dtype)
    return {"sum": 0, "prod": 1, "amax": limits.min, "amin": limits.max}[how]


def _reshape(call: BuiltinCall) -> str:
    """Reshapes with explicit sizes, since `aten.view` cannot tell how dynamic sizes regroup."""
    types = f"{call.sized(call.args[0].type)} -> {call.sized(call.type)}"
    return f"flow.tensor.reshape {call.tensors[0][0]} : {types}"


def _fusion_barrier(call: BuiltinCall) -> str:
    """Prints a copy, which no fusion crosses, and which IREE elides where that is safe."""
    return f"flow.tensor.clone {call.tensors[0][0]} : {call.sized(call.type)}"


def _optimization_barrier(call: BuiltinCall) -> str:
    """Hides a constant from folding. The barrier also hides aliasing, so nothing may write to
    its result in place."""
    return f"util.optimization_barrier {_listed(call.tensors)}"


def _own_buffer(call: BuiltinCall) -> str:
    """Hides a tensor's offset into its buffer, and restates the sizes that the barrier loses."""
    hidden = call.define(_optimization_barrier(call))
    return f"flow.tensor.tie_shape {hidden} : {call.sized(call.type)}"


def _size_as_tensor(call: BuiltinCall) -> str:
    return f"flow.tensor.splat {call.integer(call.args[0])} : tensor<i64>"


def _bitcast(call: BuiltinCall) -> str:
    return f"arith.bitcast {_listed(call.tensors)} to {call.result}"


def _gather_rows(call: BuiltinCall) -> str:
    (matrix, matrix_type), rows = call.tensors
    body = (
        "%i = arith.index_cast %row : i64 to index",
        "%j = linalg.index 1 : index",
        f"%x = tensor.extract {matrix}[%i, %j] : {matrix_type}",
    )
    return call.generic({"row": (rows, "i")}, "i, j", "i, j", *body)


def _in_window(stride: Sequence[int], dilation: Sequence[int]) -> str:
    return f"n, c, h * {stride[0]} + i * {dilation[0]}, w * {stride[1]} + j * {dilation[1]}"


def _depthwise(call: BuiltinCall) -> str:
    """Convolves [n, c, y, x] with [c, m, i, j] to [n, c, m, h, w]. Linalg's own op is NHWC, and for
    SPIR-V IREE then has one thread zero an element while another adds to it."""
    image, filters = call.tensors
    ins = {"pixel": (image, _in_window(*call.args[2:])), "weight": (filters, "c, m, i, j")}
    term = f"%term = arith.mulf %pixel, %weight : {call.element}"
    total = call.combined("sum", "%old", "%term")
    return call.generic(ins, "n, c, m, h, w, i, j", "n, c, m, h, w", term, total, how="sum")


def _integer_matmul(call: BuiltinCall) -> str:
    body = (
        "%left = arith.extsi %a : i8 to i32",
        "%right = arith.extsi %b : i8 to i32",
        "%term = arith.muli %left, %right : i32",
        call.combined("sum", "%old", "%term"),
    )
    ins = {"a": (call.tensors[0], "i, k"), "b": (call.tensors[1], "k, j")}
    return call.generic(ins, "i, j, k", "i, j", *body, how="sum")


def _scatter_rows(call: BuiltinCall) -> str:
    """Scatters rows sequentially, so that a repeated index behaves as it does in eager."""
    (matrix, rows, updates), how, element = call.tensors, call.args[-1], call.element
    body, kept = (call.combined(how, "%old", "%new"), "%x") if how in _COMBINERS else ("", "%new")
    return (
        "iree_linalg_ext.scatter dimension_map = [0] unique_indices(false) "
        f"ins({_listed([updates, rows])}) outs({_listed([matrix])}) "
        f"{{ ^bb0(%new: {element}, %old: {element}): {body} "
        f"iree_linalg_ext.yield {kept} : {element} }} -> {call.result}"
    )


def _reduce(call: BuiltinCall) -> str:
    """Prints a reduction. torch-mlir's have wrong identities for some types, or count in f64."""
    source, how, dims = call.args
    axes = range(len(source.type.shape))
    loops, kept = (", ".join(f"d{d}" for d in axes if d not in gone) for gone in ((), dims))
    body = call.combined(how, "%new", "%old")
    return call.generic({"new": (call.tensors[0], loops)}, loops, kept, body, how=how)


def _scan(call: BuiltinCall) -> str:
    """Prints a sequential inclusive scan along each row of a matrix."""
    element, totals = call.element, TensorType(call.type.shape[:1], call.type.dtype)
    types = f"{call.result}, {builtin_type(totals)}"
    return (
        f"iree_linalg_ext.scan dimension(1) inclusive(true) ins({_listed(call.tensors)}) "
        f"outs({call.empty(call.type)}, {call.empty(totals)} : {types}) {{ "
        f"^bb0(%old: {element}, %new: {element}): {call.combined(call.args[1], '%old', '%new')}"
        f"{call.operands.location} iree_linalg_ext.yield %x : {element} }} -> {types}"
    )


def _search(call: BuiltinCall) -> str:
    """Prints a binary search of each row of a matrix for each value in that row of another."""
    (sequence, sequence_type), values = call.tensors
    (_, length), dtype = call.args[0].type
    compare = f"{'cmpf o' if dtype.is_floating_point else 'cmpi s'}{'gt' if call.args[2] else 'ge'}"
    body = (
        "%row = linalg.index 0 : index",
        "%zero = arith.constant 0 : index",
        "%one = arith.constant 1 : index",
        f"%found:2 = scf.while (%low = %zero, %high = {call.index(length)}) "
        ": (index, index) -> (index, index) { %open = arith.cmpi slt, %low, %high : index",
        "scf.condition(%open) %low, %high : index, index",
        "} do { ^bb0(%low: index, %high: index): %sum = arith.addi %low, %high : index",
        "%middle = arith.shrui %sum, %one : index",
        f"%met = tensor.extract {sequence}[%row, %middle] : {sequence_type}",
        f"%beyond = arith.{compare}, %met, %value : {signless(dtype)}",
        "%next = arith.addi %middle, %one : index",
        "%raised = arith.select %beyond, %low, %next : index",
        "%lowered = arith.select %beyond, %middle, %high : index",
        "scf.yield %raised, %lowered : index, index }",
        "%x = arith.index_cast %found#0 : index to i32",
    )
    return call.generic({"value": (values, "i, j")}, "i, j", "i, j", *body)


def _integer_division(call: BuiltinCall) -> str:
    """Divides, with a divisor of 0 or -1 taken as 1, since hardware can trap on those. The select
    is in the division's own body, because IREE also divides by a vector's zero padding."""
    axes, element = ", ".join(f"d{d}" for d in range(len(call.type.shape))), call.element
    body = (
        f"%one = arith.constant 1 : {element}",
        f"%next = arith.addi %divisor, %one : {element}",
        f"%traps = arith.cmpi ule, %next, %one : {element}",
        f"%safe = arith.select %traps, %one, %divisor : {element}",
        f"%x = arith.divsi %dividend, %safe : {element}",
    )
    ins = {"dividend": (call.tensors[0], axes), "divisor": (call.tensors[1], axes)}
    return call.generic(ins, axes, axes, *body)


def _elementwise(name: str) -> Primitive:
    """Returns a primitive for a binary op of the arith or math dialect."""
    return Primitive(name, lambda call: f"{name} {call.tensors[0][0]}, {_listed(call.tensors[1:])}")


def float_comparison(predicate: str) -> Primitive:
    return _elementwise(f"arith.cmpf {predicate},")


INTEGER_DIVISION = Primitive("arith.divsi", _integer_division)
FLOAT_REMAINDER = _elementwise("arith.remf")
POWER = _elementwise("math.powf")
SHIFT_LEFT = _elementwise("arith.shli")
SHIFT_RIGHT = _elementwise("arith.shrsi")
BITCAST = Primitive("arith.bitcast", _bitcast)
FENCE = Primitive("flow.tensor.clone", _fusion_barrier)
HIDDEN = Primitive("util.optimization_barrier", _optimization_barrier)
OWN_BUFFER = Primitive("own_buffer", _own_buffer)
REDUCE = Primitive("explorer.reduce", _reduce)
SCAN = Primitive("iree_linalg_ext.scan", _scan, results=2)
SEARCH = Primitive("explorer.search", _search)
GATHER_ROWS = Primitive("explorer.gather_rows", _gather_rows)
DEPTHWISE = Primitive("explorer.depthwise", _depthwise)
INTEGER_MATMUL = Primitive("explorer.integer_product", _integer_matmul)
SCATTER_ROWS = Primitive("iree_linalg_ext.scatter", _scatter_rows)
RESHAPE = Primitive("flow.tensor.reshape", _reshape)
SIZE_AS_TENSOR = Primitive("flow.tensor.splat", _size_as_tensor)
