"""Counts a kernel's FLOPs and bytes in its IR, where repeated or dropped work shows."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy

from explorer.analysis.kernels import evaluator
from explorer.analysis.kernels.cost import SOFTMAX_FLOPS, Work
from explorer.analysis.kernels.evaluator import Evaluator, Integer, Shape, add, multiply, producer
from explorer.compiler import listing
from explorer.compiler.loop_nests import is_linalg
from explorer.compiler.signatures import type_of
from explorer.language.codegen.executable import COUNTS_ACCESSES, STATUS_FILE
from explorer.lowering.syntax import MlirType

LOAD, STORE = "iree_tensor_ext.dispatch.tensor.load", "iree_tensor_ext.dispatch.tensor.store"
# A kernel may state its FLOPs in these attributes, to leave out its work on padding.
STATED_FLOPS, STATED_MATMUL_FLOPS = "explorer.flops", "explorer.matmul_flops"
_ARITHMETIC = ("addf", "subf", "mulf", "divf", "remf", "negf", "cmpf", "maximumf", "minimumf")
_FLOAT_OPS = ("math.", *(f"arith.{name}" for name in (*_ARITHMETIC, "maxnumf", "minnumf")))
_FMAS = ("math.fma", "vector.fma")
_CONTRACTIONS = ("vector.contract", "vector.outerproduct")
_REDUCTIONS = ("vector.reduction", "vector.multi_reduction", "vector.scan")
_WORKGROUP_SIZE = re.compile(r"workgroup_size = \[([\d, ]+)\]")


def is_handwritten(function: Any) -> bool:
    """Whether a kernel came with its own loops over memory, and was not formed from linalg ops."""
    types = (str(x.type) for x in (*listing.body_of(function).arguments, *_bindings(function)))
    return not any("dispatch.tensor<" in type for type in types)


def states_flops(function: Any) -> bool:
    return STATED_MATMUL_FLOPS in function.attributes


def of_kernel(function: Any, arguments: Sequence[Integer], workgroups: Shape) -> Work:
    """Counts one launch. `arguments` are the integers that follow the kernel's bindings."""
    parameters = listing.body_of(function).arguments
    values = Evaluator(function, [*[None] * (len(parameters) - len(arguments)), *arguments])
    if not is_handwritten(function):
        counts = (values.count(function, leaf) for leaf in (_flops, _matmul_flops))
        return _work(*counts, _tensor_traffic(values, function))
    moved = add(*(_bytes(values, buffer) for buffer in _bindings(function)))
    if states_flops(function):
        matmul = function.attributes[STATED_MATMUL_FLOPS].value
        has_all = STATED_FLOPS in function.attributes
        return _work(function.attributes[STATED_FLOPS].value if has_all else matmul, matmul, moved)
    attributes = (str(function.attributes[n].attr) for n in range(len(function.attributes)))
    size = _WORKGROUP_SIZE.search(" ".join(attributes))
    threads = tuple(map(int, size[1].split(","))) if size else ()
    grid = (values.count_grid(function, x, workgroups, threads) for x in (_flops, _matmul_flops))
    if COUNTS_ACCESSES in function.attributes:
        accessed = values.count_grid(function, _accessed_bytes, workgroups, threads)
        moved = moved if accessed is None else accessed
    return _work(*grid, moved)


def of_loop_nest(values: Evaluator, operation: Any) -> Work:
    """Counts one linalg op, or a loop with all that is in it."""
    inside = [operation, *listing.descendants(operation)]
    made = {value for x in inside for value in x.results}
    made.update(
        value for x in inside for block in listing.blocks_of(x) for value in block.arguments
    )
    buffers = {x for op in inside for x in op.operands if x not in made and type_of(x).shape}
    counts = (values.count(operation, leaf) for leaf in (_flops, _matmul_flops))
    return _work(*counts, add(*(_bytes(values, x) for x in buffers)))


def runs_of(values: Evaluator, operation: Any) -> int | None:
    """Returns how often the loops and branches of its function run an op."""
    outermost = operation
    while "function_type" not in outermost.parent.attributes:
        outermost = outermost.parent
    if outermost == operation:
        return 1
    runs = values.count(outermost, lambda _, leaf: int(leaf == operation))
    return runs if type(runs) is int else None


def _work(*counts: Integer) -> Work:
    return Work(*(x if type(x) is int else None for x in counts))


def _bindings(function: Any) -> list[Any]:
    return [x.result for x in listing.children(function) if x.name == "stream.binding.subspan"]


def _bytes(values: Evaluator, tensor: Any) -> Integer:
    dtype, text = evaluator.inner_type(tensor).dtype, str(tensor.type)
    if vector := re.search(r"vector<([\dx]+x\w+)>", text):  # a memref of vectors
        return multiply(values.numel(tensor), MlirType.parse(f"tensor<{vector[1]}>").bytes)
    return multiply(values.numel(tensor), dtype and dtype.itemsize)


def _accessed_bytes(values: Evaluator, op: Any) -> Integer:
    """Returns the bytes that a load or a store moves, if it is in an input or a result."""
    if not op.name.startswith(("memref.", "vector.")) or not op.name.endswith(("load", "store")):
        return 0
    memref = next(x for x in op.operands if str(x.type).startswith("memref<"))
    is_status = any(mark.file == STATUS_FILE for mark in listing.marks_of(memref.location))
    if is_status or getattr(producer(memref), "name", "").startswith("memref.alloc"):
        return 0
    moved = op.results[0] if op.results else op.operands[-("masked" in op.name)]
    return math.prod(_vector_shape(moved)) * int(re.findall(r"\d+", str(moved.type))[-1]) // 8


def _tensor_traffic(values: Evaluator, function: Any) -> Integer:
    body = listing.children(function)
    stored = [operation.operands[0] for operation in body if operation.name == STORE]
    loaded = [operation.result for operation in body if operation.name == LOAD]
    for scatter in (x for x in body if x.name == "iree_linalg_ext.scatter"):  # it works in place
        updates, *_, destination = scatter.operands
        stored = [updates if x.type == destination.type else x for x in stored]
        loaded = [x for x in loaded if x != destination]
    if not stored:  # it stores inside its loops
        return add(*(_bytes(values, binding) for binding in _bindings(function)))
    written = add(*map(values.numel, stored))
    traffic = [_bytes(values, x) for x in stored]
    for tensor in loaded:
        size, dtype = _bytes(values, tensor), type_of(tensor).dtype
        if dtype and {use.owner.operation.name for use in tensor.uses} == {"tensor.extract"}:
            # A table that is only looked up is not read in full.
            size = evaluator.apply(numpy.minimum, size, multiply(written, dtype.itemsize))
        traffic.append(size)
    return add(*traffic)


def _flops(values: Evaluator, op: Any) -> Integer:
    name = op.name
    if name == "linalg.softmax":
        return multiply(values.numel(op.operands[0]), SOFTMAX_FLOPS)
    if name in _CONTRACTIONS:
        return _matmul_flops(values, op)
    if name.startswith(_FLOAT_OPS) or name in (*_FMAS, *_REDUCTIONS):
        is_float = re.search(r"f\d+\w*>?$", str(op.operands[0].type))
        return multiply(_elements(values, op.operands[0]), 1 + (name in _FMAS)) if is_float else 0
    steps = [step.name for step in listing.descendants(op)] if len(op.regions) else []
    each = sum(x.startswith(_FLOAT_OPS) + (x in _FMAS) for x in steps)
    if is_linalg(name):
        each = each or 2 * is_contraction(op)
        return each and multiply(_iterations(values, op), each)
    if name in ("iree_linalg_ext.scan", "iree_linalg_ext.scatter"):
        return multiply(values.numel(op.operands[0]), each)
    return None if each or _is_opaque(op) else 0


def _matmul_flops(values: Evaluator, op: Any) -> Integer:
    if is_linalg(op.name):
        return multiply(2, _iterations(values, op)) if is_contraction(op) else 0
    if op.name == "vector.outerproduct":
        return 2 * math.prod(_vector_shape(op.results[0]))
    if op.name == "vector.contract":
        maps = [each.value for each in op.attributes["indexing_maps"]]
        return multiply(2, _loop_sizes(maps, [_vector_shape(x) for x in op.operands]))
    if _is_multiply_accumulate(op):
        return multiply(2, _elements(values, op.results[0]))
    return None if _is_opaque(op) and not op.name.endswith(".fft") else 0


def _is_opaque(op: Any) -> bool:
    return op.name.endswith((".fft", ".call", "attention")) or "ukernel" in op.name


def _vector_shape(value: Any) -> tuple[int, ...]:
    found = re.match(r"vector<((?:\d+x)*)", str(value.type))
    return tuple(map(int, re.findall(r"\d+", found[1]))) if found else ()


def _elements(values: Evaluator, value: Any) -> Integer:
    return values.numel(value) if type_of(value).shape else math.prod(_vector_shape(value))


def _is_multiply_accumulate(op: Any) -> bool:
    """Whether an op of a handwritten loop adds the product of two variables to a running sum."""
    while (parts := _multiply_add(op)) is not None:
        a, b, total = parts
        if a == b or _is_constant(a) or _is_constant(b):
            return False
        if (source := producer(total)) is None:  # a loop carries the sum
            return True
        if source.name.endswith((".load", ".transfer_read")):  # the sum may be kept in memory
            users = (use.owner.operation for use in source.operands[0].uses)
            return any(user.name.endswith((".store", ".transfer_write")) for user in users)
        if _is_constant(total):
            return bool(re.search(r"[ <]0\.0+e\+00", str(source)))
        op = source
    return False


def _multiply_add(op: Any) -> tuple[Any, Any, Any] | None:
    """Returns a, b and c if the op computes a * b + c."""
    if op.name in _FMAS:
        return op.operands[0], op.operands[1], op.operands[2]
    for side in (1, 0) if op.name == "arith.addf" else ():
        if (factors := producer(op.operands[side])) is not None and factors.name == "arith.mulf":
            return factors.operands[0], factors.operands[1], op.operands[1 - side]
    return None


def _is_constant(value: Any) -> bool:
    return (op := producer(value)) is not None and op.name == "arith.constant"


def is_contraction(op: Any) -> bool:
    """Whether a linalg op is a matmul or a convolution."""
    steps = [step.name for step in listing.descendants(op)]
    if not any({f"arith.mul{kind}", f"arith.add{kind}"} <= {*steps} for kind in "fi"):
        return False
    maps = _indexing_maps(op)
    reduces = len(maps) == 3 and len(maps[-1].results) < maps[-1].n_dims
    # Two operands with one indexing map make a dot product, unless more is done to them.
    return reduces and (maps[0] != maps[1] or sum(x.startswith(_FLOAT_OPS) for x in steps) <= 2)


def _indexing_maps(op: Any) -> list[Any]:
    """Returns no maps if they are not known."""
    from iree.compiler.dialects import linalg

    if op.name == "linalg.generic":  # upstream's too, which IREE's bindings do not know
        return [each.value for each in op.attributes["indexing_maps"]]
    return [each.value for each in linalg.get_indexing_maps(op) or ()]


def _iterations(values: Evaluator, op: Any) -> Integer:
    """Returns how often a linalg op's body runs."""
    return _loop_sizes(_indexing_maps(op), [values.shape(x) for x in op.operands])


def _loop_sizes(maps: Sequence[Any], shapes: Sequence[Shape]) -> Integer:
    """Returns the product of the sizes of the loops that index these shapes."""
    sizes = {
        str(index): size
        for shape, indexing in zip(shapes, maps, strict=False)
        for size, index in zip(shape, indexing.results, strict=True)
        if size is not None
    }
    return multiply(*(sizes.get(f"d{n}") for n in range(maps[0].n_dims))) if maps else None
