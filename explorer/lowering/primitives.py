"""The few ops that we write in IREE's own dialects, because the torch dialect's way fails."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from explorer.graph import Op, TensorType
from explorer.lowering import syntax
from explorer.lowering.operands import Operands


@dataclass(frozen=True)
class Primitive:
    name: str
    print_call: Callable[[Op, Operands], list[str]]


def _integer(size: object, operands: Operands) -> str:
    return operands.define(f"torch_c.to_i64 {operands.of(size)[0]}")[0]


def _sized(type: TensorType, operands: Operands) -> str:
    """A type with its dynamic sizes, as the flow dialect wants it."""
    sizes = [_index(dim, operands) for dim in type.shape if not isinstance(dim, int)]
    return syntax.builtin_type(type) + (f"{{{', '.join(sizes)}}}" if sizes else "")


def _reshape(op: Op, operands: Operands) -> list[str]:
    """`aten.view` cannot tell how dynamic sizes regroup. We know every size, so we say them."""
    source, type = op.args[0], op.results[0].type
    id = operands.to_builtin(operands.ids[source], source.type)
    types = f"{_sized(source.type, operands)} -> {_sized(type, operands)}"
    return [operands.from_builtin(operands.define(f"flow.tensor.reshape {id} : {types}")[0], type)]


def _fence(op: Op, operands: Operands) -> list[str]:
    """A copy, which no fusion crosses, and which IREE leaves out where that is safe."""
    ((id, _),), type = _tensors(op, operands), op.results[0].type
    (id,) = operands.define(f"flow.tensor.clone {id} : {_sized(type, operands)}")
    return [operands.from_builtin(id, type)]


def _hidden(op: Op, operands: Operands) -> list[str]:
    """A constant that cannot be folded. Not for other tensors: the barrier also hides that they
    share memory, and IREE then overwrites one that is still needed."""
    ((id, type),) = _tensors(op, operands)
    (id,) = operands.define(f"util.optimization_barrier {id} : {type}")
    return [operands.from_builtin(id, op.results[0].type)]


def _size_as_tensor(op: Op, operands: Operands) -> list[str]:
    (id,) = operands.define(f"flow.tensor.splat {_integer(op.args[0], operands)} : tensor<i64>")
    return [operands.from_builtin(id, op.results[0].type)]


def _index(size: object, operands: Operands) -> str:
    return operands.define(f"arith.index_cast {_integer(size, operands)} : i64 to index")[0]


def _empty(type: TensorType, operands: Operands) -> str:
    sizes = ", ".join(_index(dim, operands) for dim in type.shape if not isinstance(dim, int))
    return operands.define(f"tensor.empty({sizes}) : {syntax.builtin_type(type)}")[0]


def _tensors(op: Op, operands: Operands) -> list[tuple[str, str]]:
    return [
        (operands.to_builtin(operands.ids[value], value.type), syntax.builtin_type(value.type))
        for value in op.operands
    ]


def _gather_rows(op: Op, operands: Operands) -> list[str]:
    (matrix, matrix_type), (rows, rows_type) = _tensors(op, operands)
    type = op.results[0].type
    result, element = syntax.builtin_type(type), syntax.signless(type.dtype)
    (id,) = operands.define(
        "linalg.generic {indexing_maps = "
        "[affine_map<(i, j) -> (i)>, affine_map<(i, j) -> (i, j)>], "
        'iterator_types = ["parallel", "parallel"]} '
        f"ins({rows} : {rows_type}) outs({_empty(type, operands)} : {result}) {{ "
        f"^bb0(%row: i64, %unused: {element}): "
        f"%i = arith.index_cast %row : i64 to index {operands.location} "
        f"%j = linalg.index 1 : index {operands.location} "
        f"%x = tensor.extract {matrix}[%i, %j] : {matrix_type} {operands.location} "
        f"linalg.yield %x : {element} }} -> {result}"
    )
    return [operands.from_builtin(id, type)]


def _patches(op: Op, operands: Operands) -> list[str]:
    """[n, c, y, x] -> [c, i, j, n, h, w]. A gather would work out each element's place anew."""
    ((source, source_type),), (_, stride, dilation) = _tensors(op, operands), op.args
    type = op.results[0].type
    result, element = syntax.builtin_type(type), syntax.signless(type.dtype)
    loops = "(c, i, j, n, h, w)"
    read = f"(n, c, h * {stride[0]} + i * {dilation[0]}, w * {stride[1]} + j * {dilation[1]})"
    maps = ", ".join(f"affine_map<{loops} -> {used}>" for used in (read, loops))
    kinds = ", ".join(['"parallel"'] * 6)
    (id,) = operands.define(
        f"linalg.generic {{indexing_maps = [{maps}], iterator_types = [{kinds}]}} "
        f"ins({source} : {source_type}) outs({_empty(type, operands)} : {result}) {{ "
        f"^bb0(%x: {element}, %unused: {element}): linalg.yield %x : {element} }} -> {result}"
    )
    return [operands.from_builtin(id, type)]


def _depthwise(op: Op, operands: Operands) -> list[str]:
    """[n, c, y, x] and [c, m, i, j] -> [n, c, m, h, w], with the loops in the result's order.

    Linalg's own op has the channels last. For SPIR-V, IREE then has one thread set an element to
    zero while another adds to it.
    """
    ids, types = zip(*_tensors(op, operands), strict=True)
    type, (stride, dilation) = op.results[0].type, op.args[2:]
    result, element = syntax.builtin_type(type), syntax.signless(type.dtype)
    zero = operands.constant("sum_start", f"arith.constant 0.0 : {element}")
    (zeros,) = operands.define(
        f"linalg.fill ins({zero} : {element}) outs({_empty(type, operands)} : {result}) -> {result}"
    )
    read = f"(n, c, h * {stride[0]} + i * {dilation[0]}, w * {stride[1]} + j * {dilation[1]})"
    used = (read, "(c, m, i, j)", "(n, c, m, h, w)")
    maps = ", ".join(f"affine_map<(n, c, m, h, w, i, j) -> {x}>" for x in used)
    kinds = ", ".join(['"parallel"'] * 5 + ['"reduction"'] * 2)
    (id,) = operands.define(
        f"linalg.generic {{indexing_maps = [{maps}], iterator_types = [{kinds}]}} "
        f"ins({', '.join(ids)} : {', '.join(types)}) outs({zeros} : {result}) {{ "
        f"^bb0(%x: {element}, %weight: {element}, %old: {element}): "
        f"%term = arith.mulf %x, %weight : {element} {operands.location} "
        f"%new = arith.addf %old, %term : {element} {operands.location} "
        f"linalg.yield %new : {element} }} -> {result}"
    )
    return [operands.from_builtin(id, type)]


_COMBINERS = {  # for floats, and for integers
    "sum": ("addf", "addi"),
    "prod": ("mulf", "muli"),
    "amax": ("maximumf", "maxsi"),
    "amin": ("minimumf", "minsi"),
}


def _scatter_rows(op: Op, operands: Operands) -> list[str]:
    """Rows are written one after another, so a repeated index behaves as it does in eager."""
    (matrix, result), (rows, rows_type), (updates, updates_type) = _tensors(op, operands)
    type, combine = op.results[0].type, op.args[-1]
    element = syntax.signless(type.dtype)
    body = f"iree_linalg_ext.yield %new : {element}"
    if combine in _COMBINERS:
        name = _COMBINERS[combine][not type.dtype.is_floating_point]
        body = f"%x = arith.{name} %old, %new : {element} iree_linalg_ext.yield %x : {element}"
    (id,) = operands.define(
        "iree_linalg_ext.scatter dimension_map = [0] unique_indices(false) "
        f"ins({updates}, {rows} : {updates_type}, {rows_type}) outs({matrix} : {result}) "
        f"{{ ^bb0(%new: {element}, %old: {element}): {body} }} -> {result}"
    )
    return [operands.from_builtin(id, type)]


def _reduce(op: Op, operands: Operands) -> list[str]:
    """The dialect's own reductions start from the wrong value for some types, or count in f64."""
    ((source, source_type),) = _tensors(op, operands)
    type, how, dims = op.results[0].type, op.args[1], op.args[2]
    result, element = syntax.builtin_type(type), syntax.signless(type.dtype)
    is_float = type.dtype.is_floating_point
    low, high = (
        (-math.inf, math.inf)
        if is_float
        else (torch.iinfo(type.dtype).min, torch.iinfo(type.dtype).max)
    )
    neutral = {"sum": 0, "prod": 1, "amax": low, "amin": high}[how]
    spelled = syntax.float_literal(float(neutral), type.dtype) if is_float else neutral
    start = operands.constant(f"{how}_start", f"arith.constant {spelled} : {element}")
    empty = _empty(type, operands)
    (filled,) = operands.define(
        f"linalg.fill ins({start} : {element}) outs({empty} : {result}) -> {result}"
    )
    loops = [f"d{d}" for d in range(len(op.args[0].type.shape))]
    kept = [loop for d, loop in enumerate(loops) if d not in dims]
    maps = ", ".join(
        f"affine_map<({', '.join(loops)}) -> ({', '.join(used)})>" for used in (loops, kept)
    )
    kinds = ", ".join('"parallel"' if loop in kept else '"reduction"' for loop in loops)
    (id,) = operands.define(
        f"linalg.generic {{indexing_maps = [{maps}], iterator_types = [{kinds}]}} "
        f"ins({source} : {source_type}) outs({filled} : {result}) {{ "
        f"^bb0(%new: {element}, %old: {element}): "
        f"%x = arith.{_COMBINERS[how][not is_float]} %new, %old : {element} {operands.location} "
        f"linalg.yield %x : {element} }} -> {result}"
    )
    return [operands.from_builtin(id, type)]


def _scan(op: Op, operands: Operands) -> list[str]:
    """Along the rows of a matrix, one element after another."""
    ((source, result),), type = _tensors(op, operands), op.results[0].type
    element, totals = syntax.signless(type.dtype), TensorType(type.shape[:1], type.dtype)
    name = _COMBINERS[op.args[1]][not type.dtype.is_floating_point]
    types = f"{result}, {syntax.builtin_type(totals)}"
    id, _ = operands.define(
        f"iree_linalg_ext.scan dimension(1) inclusive(true) ins({source} : {result}) "
        f"outs({_empty(type, operands)}, {_empty(totals, operands)} : {types}) {{ "
        f"^bb0(%old: {element}, %new: {element}): "
        f"%x = arith.{name} %old, %new : {element} {operands.location} "
        f"iree_linalg_ext.yield %x : {element} }} -> {types}",
        count=2,
    )
    return [operands.from_builtin(id, type)]


def _search(op: Op, operands: Operands) -> list[str]:
    """A binary search of each row of a matrix for each value in that row of another."""
    (sequence, sequence_type), (values, values_type) = _tensors(op, operands)
    type, (length, dtype) = op.results[0].type, (op.args[0].type.shape[1], op.args[0].type.dtype)
    result, element = syntax.builtin_type(type), syntax.signless(dtype)
    compare = f"{'cmpf o' if dtype.is_floating_point else 'cmpi s'}{'gt' if op.args[2] else 'ge'}"
    lines = [
        "%row = linalg.index 0 : index",
        "%zero = arith.constant 0 : index",
        "%one = arith.constant 1 : index",
        f"%found:2 = scf.while (%low = %zero, %high = {_index(length, operands)}) "
        ": (index, index) -> (index, index) { %open = arith.cmpi slt, %low, %high : index",
        "scf.condition(%open) %low, %high : index, index",
        "} do { ^bb0(%low: index, %high: index): %sum = arith.addi %low, %high : index",
        "%middle = arith.shrui %sum, %one : index",
        f"%x = tensor.extract {sequence}[%row, %middle] : {sequence_type}",
        f"%beyond = arith.{compare}, %x, %value : {element}",
        "%next = arith.addi %middle, %one : index",
        "%raised = arith.select %beyond, %low, %next : index",
        "%lowered = arith.select %beyond, %middle, %high : index",
        "scf.yield %raised, %lowered : index, index }",
        "%place = arith.index_cast %found#0 : index to i32",
    ]
    body = " ".join(f"{line} {operands.location}" for line in lines)
    (id,) = operands.define(
        "linalg.generic {indexing_maps = "
        "[affine_map<(i, j) -> (i, j)>, affine_map<(i, j) -> (i, j)>], "
        'iterator_types = ["parallel", "parallel"]} '
        f"ins({values} : {values_type}) outs({_empty(type, operands)} : {result}) {{ "
        f"^bb0(%value: {element}, %unused: i32): {body} "
        f"linalg.yield %place : i32 }} -> {result}"
    )
    return [operands.from_builtin(id, type)]


def _elementwise(name: str) -> Primitive:
    """An op of the arith or math dialect, on operands of one type."""

    def print_call(op: Op, operands: Operands) -> list[str]:
        ids, types = zip(*_tensors(op, operands), strict=True)
        (id,) = operands.define(f"{name} {', '.join(ids)} : {types[0]}")
        return [operands.from_builtin(id, op.results[0].type)]

    return Primitive(name, print_call)


def _integer_division(op: Op, operands: Operands) -> list[str]:
    """A divisor of 0 or -1, on which the hardware can trap, counts as 1. That is decided in the
    division's own body, since IREE also divides by the zeros that it pads a vector with."""
    (dividend, tensor), (divisor, _) = _tensors(op, operands)
    type = op.results[0].type
    element, axes = syntax.signless(type.dtype), ", ".join(f"d{d}" for d in range(len(type.shape)))
    maps = ", ".join([f"affine_map<({axes}) -> ({axes})>"] * 3)
    loops = ", ".join(['"parallel"'] * len(type.shape))
    lines = [
        f"%one = arith.constant 1 : {element}",
        f"%next = arith.addi %divisor, %one : {element}",
        f"%traps = arith.cmpi ule, %next, %one : {element}",
        f"%safe = arith.select %traps, %one, %divisor : {element}",
        f"%quotient = arith.divsi %dividend, %safe : {element}",
    ]
    body = " ".join(f"{line} {operands.location}" for line in lines)
    (id,) = operands.define(
        f"linalg.generic {{indexing_maps = [{maps}], iterator_types = [{loops}]}} "
        f"ins({dividend}, {divisor} : {tensor}, {tensor}) "
        f"outs({_empty(type, operands)} : {tensor}) {{ "
        f"^bb0(%dividend: {element}, %divisor: {element}, %unused: {element}): {body} "
        f"linalg.yield %quotient : {element} }} -> {tensor}"
    )
    return [operands.from_builtin(id, type)]


def _bitcast(op: Op, operands: Operands) -> list[str]:
    ((source, source_type),), type = _tensors(op, operands), op.results[0].type
    (id,) = operands.define(
        f"arith.bitcast {source} : {source_type} to {syntax.builtin_type(type)}"
    )
    return [operands.from_builtin(id, type)]


def float_comparison(predicate: str) -> Primitive:
    return _elementwise(f"arith.cmpf {predicate},")


INTEGER_DIVISION = Primitive("arith.divsi", _integer_division)
FLOAT_REMAINDER = _elementwise("arith.remf")
POWER = _elementwise("math.powf")
SHIFT_LEFT = _elementwise("arith.shli")
SHIFT_RIGHT = _elementwise("arith.shrsi")
BITCAST = Primitive("arith.bitcast", _bitcast)
FENCE = Primitive("flow.tensor.clone", _fence)
HIDDEN = Primitive("util.optimization_barrier", _hidden)
REDUCE = Primitive("explorer.reduce", _reduce)
SCAN = Primitive("iree_linalg_ext.scan", _scan)
SEARCH = Primitive("explorer.search", _search)
GATHER_ROWS = Primitive("explorer.gather_rows", _gather_rows)
PATCHES = Primitive("explorer.patches", _patches)
DEPTHWISE = Primitive("explorer.depthwise", _depthwise)
SCATTER_ROWS = Primitive("iree_linalg_ext.scatter", _scatter_rows)
RESHAPE = Primitive("flow.tensor.reshape", _reshape)
SIZE_AS_TENSOR = Primitive("flow.tensor.splat", _size_as_tensor)
