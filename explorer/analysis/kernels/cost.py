"""FLOPs and bytes, of a recorded op and of a kernel. What we cannot count is None, never 0.

A multiply-add is two FLOPs. Any other arithmetic op on floats, even `exp`, is one.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.flop_counter import flop_registry

from explorer.compiler import listing
from explorer.compiler.loop_nests import LOOPS, is_linalg
from explorer.compiler.signatures import type_of
from explorer.graph import Op, Value, map_arguments
from explorer.lowering.cpu_kernels.kernel import STATED_FLOPS, STATED_MATMUL_FLOPS, CpuKernel
from explorer.recording.shapes import schemas
from explorer.recording.torch_private import OpOverload

# FLOPs for each element of the first operand, as the usual formulas have them.
_PER_ELEMENT = {
    **{"softmax": 5, "layer_norm": 7, "group_norm": 7, "batch_norm": 2, "mse_loss": 3},
    **{"l1_loss": 3, "huber_loss": 3, "binary_cross_entropy": 7, "mean": 1, "adaptive_": 1},
}
_MOVES = (
    *("clone", "copy", "cat", "stack", "embedding", "index", "gather", "select", "slice", "pad"),
    *("flip", "repeat", "tril", "triu", "full", "zeros", "ones", "empty", "fill", "arange"),
    *("lift", "tensor", "view"),
)
_ADDS = ("add", "reduce", "bag")  # as in index_add
_VIEWS = ("aten.view.", "aten.permute.", "aten.expand.", "flow.tensor.reshape")
_ARITHMETIC = ("addf", "subf", "mulf", "divf", "remf", "negf", "cmpf", "maximumf", "minimumf")
_FLOAT_OPS = ("math.", *(f"arith.{name}" for name in (*_ARITHMETIC, "maxnumf", "minnumf")))
_VECTOR_WORK = tuple(
    f"vector.{name}" for name in ("contract", "outerproduct", "fma", "reduction", "multi_reduction")
)
_AFFINE, _FORALL = ("lowerBoundMap", "upperBoundMap", "step"), ("LowerBound", "UpperBound", "Step")
_LOAD, _STORE = "iree_tensor_ext.dispatch.tensor.load", "iree_tensor_ext.dispatch.tensor.store"


class Cost(NamedTuple):
    flops: int | None
    matmul_flops: int | None  # of matmuls and convolutions: what PyTorch's FlopCounterMode counts
    bytes: int | None  # each operand read once and each result written once

    def times(self, turns: int | None) -> Cost:
        return Cost(*(_times(amount, turns) for amount in self))


def _times(amount: int | None, turns: int | None) -> int | None:
    return amount and (None if turns is None else amount * turns)


def total(amounts: Iterable[int | None]) -> int | None:
    listed = list(amounts)
    return None if None in listed else sum(filter(None, listed))


def most(amounts: Iterable[int | None]) -> int | None:
    listed = list(amounts)
    return None if None in listed else max(filter(None, listed), default=0)


def is_view(op: Op) -> bool:
    if isinstance(op.target, OpOverload):
        return schemas.role(op.target) is schemas.Role.VIEW
    return op.name.startswith(_VIEWS)  # the lowered ops of a saved program have only names


def flops(op: Op) -> int | None:
    """Of a recorded op."""
    if isinstance(op.target, CpuKernel) and _is_static(op):
        return int(op.target.flops_of(op)[0])
    if not isinstance(op.target, OpOverload) or not _is_static(op):
        return None
    if formula := flop_registry.get(op.target.overloadpacket):
        args, kwargs = map_arguments(_as_meta, op.args, op.kwargs)
        results = [_as_meta(result) for result in op.results]
        for position in op.absent:
            results.insert(position, None)
        return int(formula(*args, **kwargs, out_val=results if len(results) > 1 else results[0]))
    name = op.name.split(".")[1].strip("_")
    if "scaled_dot_product" in name:
        return _attention_flops(op, "backward" in name)
    if is_view(op) or (set(words := name.split("_")) & set(_MOVES) and words[-1] not in _ADDS):
        return 0
    if name.startswith("nll_loss"):
        return int(op.operands[1 + ("backward" in name)].type.numel)  # one for each target
    if pool := re.match(r"(?:max|avg)_pool(\d)d", name):
        window = schemas.bind(op.target, op.args, op.kwargs)["kernel_size"]
        outputs = op.operands[0] if "backward" in name else op.results[0]
        return int(outputs.type.numel * math.prod(window) ** (int(pool[1]) // len(window)))
    if torch.Tag.pointwise in op.target.tags:
        return int(op.results[0].type.numel)
    each = next((count for part, count in _PER_ELEMENT.items() if part in name), None)
    if each or torch.Tag.reduction in op.target.tags:
        return int(op.operands[0].type.numel * (each or 1))
    return None


def is_product(op: Op) -> bool:
    """Whether it is a matmul, a convolution or attention: one that `FlopCounterMode` counts."""
    packet = getattr(op.target, "overloadpacket", None)
    return packet in flop_registry or "scaled_dot_product" in op.name


def main_op(ops: Sequence[Op], has_product: bool) -> Op | None:
    """Of the ops that a kernel computes or finishes, the one with most work.

    A kernel with no product of its own holds at most a product's bias.
    """
    own = [op for op in ops if is_product(op) == has_product]
    return max(reversed(own or ops), key=lambda op: flops(op) or 0, default=None)


def _attention_flops(op: Op, is_backward: bool) -> int:
    """Of its two matmuls, or the five of its gradient, as PyTorch counts them on a GPU."""
    query, key, value = (x.type.shape for x in op.operands[is_backward:][:3])
    widths = 3 * query[-1] + 2 * value[-1] if is_backward else query[-1] + value[-1]
    return int(2 * math.prod(query[:-1]) * key[-2] * widths)


def bytes_moved(op: Op) -> int | None:
    """Of a recorded op, were it a kernel of its own."""
    if is_view(op):
        return 0
    values = {*op.operands, *op.results}
    return sum(x.type.numel * x.type.dtype.itemsize for x in values) if _is_static(op) else None


def _is_static(op: Op) -> bool:
    return all(value.type.is_static for value in (*op.operands, *op.results))


def _as_meta(leaf: Any) -> Any:
    if type(leaf) is not Value:
        return leaf
    return torch.empty(leaf.type.shape, dtype=leaf.type.dtype, device="meta")


def is_own_kernel(function: Any) -> bool:
    """Its loops are spelled out, so it states its work."""
    return STATED_MATMUL_FLOPS in function.attributes


def of_kernel(function: Any) -> Cost:
    """Counted from the kernel's own IR, so work that the compiler repeats or drops shows."""
    body = listing.children(function)
    if is_own_kernel(function):
        names = (x for x in (STATED_FLOPS, STATED_MATMUL_FLOPS) if x in function.attributes)
        stated = {name: function.attributes[name].value for name in names}
        products = stated[STATED_MATMUL_FLOPS]
        counts = [
            x if type(x) is int else None for x in (stated.get(STATED_FLOPS, products), products)
        ]
        bound = (x.result for x in body if x.name == "stream.binding.subspan")
        return Cost(counts[0], counts[1], total(type_of(buffer).bytes for buffer in bound))
    work = [_work(operation) for operation in body]
    stored = [type_of(operation.operands[0]) for operation in body if operation.name == _STORE]
    loaded = [operation.result for operation in body if operation.name == _LOAD]
    for scatter in (x for x in body if x.name == "iree_linalg_ext.scatter"):  # it works in place
        updates, *_, destination = scatter.operands
        stored = [type_of(updates) if x == type_of(destination) else x for x in stored]
        loaded = [x for x in loaded if x != destination]
    written = total(type.numel for type in stored)
    traffic = [*(type.bytes for type in stored), *(_bytes_read(x, written) for x in loaded)]
    return Cost(
        total(all for all, _ in work),
        total(matmul for _, matmul in work),
        total(traffic) if stored else None,
    )


def of_loop_nest(operation: Any) -> Cost:
    """Of one linalg op, or of a loop and all that is in it."""
    inside = [operation, *listing.descendants(operation)]
    made = {value for x in inside for value in x.results}
    buffers = {x for op in inside for x in op.operands if x not in made and type_of(x).shape}
    return Cost(*_work_in_loops(operation), total(type_of(x).bytes for x in buffers))


def turns_around(operation: Any) -> int | None:
    """How often the loops around it run it."""
    parent = operation.parent
    if parent is None:
        return 1
    return (
        _times(turns_around(parent), _turns(parent))
        if parent.name in LOOPS
        else turns_around(parent)
    )


def _turns(loop: Any) -> int | None:
    """If its bounds are constants."""
    head = loop.get_asm(print_generic_op_form=True).partition("\n")[0]
    if loop.name == "scf.for":
        bounds = [_constant(x) for x in loop.operands[:3]]
    elif loop.name == "affine.for":
        found = (
            re.search(rf"{x} = (?:affine_map<\(\) -> \()?(-?\d+)\)?[> ]", head) for x in _AFFINE
        )
        bounds = [int(x[1]) if x else None for x in found]
    else:
        lists = [re.search(rf"static{x} = array<i64: ([\d, ]+)>", head) for x in _FORALL]
        axes = zip(*(map(int, x[1].split(",")) for x in lists if x), strict=True)
        return math.prod(len(range(*axis)) for axis in axes) if all(lists) else None
    known = [x for x in bounds if x is not None]
    return len(range(*known)) if len(known) == 3 and known[2] else None


def _constant(value: Any) -> int | None:
    owner = getattr(value.owner, "operation", None)
    found = owner and owner.name == "arith.constant" and re.search(r"(-?\d+) : i", str(owner))
    return int(found[1]) if found else None


def _work_in_loops(operation: Any) -> tuple[int | None, int | None]:
    name = operation.name
    if is_linalg(name):
        return _work(operation)
    if name.startswith(_VECTOR_WORK) or name == "func.call":
        return None, None
    if name.startswith(_FLOAT_OPS):
        lanes = re.search(r"vector<([\dx]+)x", str(operation.results[0].type))
        return (math.prod(map(int, lanes[1].split("x"))) if lanes else 1), 0
    work = [_work_in_loops(child) for child in listing.children(operation)]
    turns = _turns(operation) if name in LOOPS else 1 if name == "vector.mask" else None
    return _times(total(x for x, _ in work), turns), _times(total(x for _, x in work), turns)


def _bytes_read(tensor: Any, elements_written: int | None) -> int | None:
    """A table that is only looked up is not read in full."""
    type, users = type_of(tensor), {use.owner.operation.name for use in tensor.uses}
    if type.bytes and type.dtype and users == {"tensor.extract"}:
        return elements_written and min(type.bytes, elements_written * type.dtype.itemsize)
    return type.bytes


def _work(operation: Any) -> tuple[int | None, int | None]:
    """All FLOPs, and those of a matmul or convolution."""
    if operation.name == "linalg.softmax":
        count = type_of(operation.operands[0]).numel
        return count and count * _PER_ELEMENT["softmax"], 0
    steps = [step.name for step in listing.descendants(operation)]
    each = sum(name.startswith(_FLOAT_OPS) for name in steps)
    if not operation.name.startswith("linalg."):
        opaque = each or operation.name.endswith((".fft", ".call")) or "ukernel" in operation.name
        sorts_or_scans = (
            operation.name.startswith("iree_linalg_ext.") and "attention" not in operation.name
        )
        return (None, 0 if sorts_or_scans else None) if opaque else (0, 0)
    multiplies = any({f"arith.mul{kind}", f"arith.add{kind}"} <= {*steps} for kind in "fi")
    if not each and not multiplies:
        return 0, 0
    maps = _indexing_maps(operation)
    reduces = len(maps) == 3 and len(maps[-1].results) < maps[-1].n_dims
    # Operands that are read alike make a dot product, unless more is done to them.
    is_matmul = multiplies and reduces and (maps[0] != maps[1] or each <= 2)
    iterations = _iterations(operation, maps)
    if iterations is None:
        return None, None if is_matmul else 0
    return iterations * (each or 2 * is_matmul), 2 * iterations * is_matmul


def _indexing_maps(operation: Any) -> list[Any]:
    """Empty if they are not known."""
    from iree.compiler.dialects import linalg

    if operation.name == "linalg.generic":  # upstream's too, which IREE's bindings do not know
        return [each.value for each in operation.attributes["indexing_maps"]]
    return [each.value for each in linalg.get_indexing_maps(operation) or ()]


def _iterations(operation: Any, maps: Sequence[Any]) -> int | None:
    """How often a linalg op's body runs."""
    sizes = {
        str(index): size
        for operand, map in zip(operation.operands, maps, strict=False)
        for size, index in zip(type_of(operand).shape or (), map.results, strict=True)
        if size is not None
    }
    loops = [sizes.get(f"d{n}") for n in range(maps[0].n_dims)] if maps else [None]
    known = [size for size in loops if size is not None]
    return math.prod(known) if len(known) == len(loops) else None
