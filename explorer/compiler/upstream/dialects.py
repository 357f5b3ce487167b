"""Restates the few ops of IREE's own dialects that lowering emits, for upstream MLIR."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from explorer.compiler import listing, process
from explorer.compiler.mlir_tools import IREE, bindings

_NOT_UPSTREAM = ("torch", "tm_tensor.", "iree_", "flow.", "util.", "hal.")


def to_upstream(text: str) -> str:
    ir = bindings()
    module = IREE.parse(text)
    with module.context:
        for operation in reversed(list(listing.descendants(module.operation))):
            if restate := _RESTATEMENTS.get(operation.name):
                with ir.InsertionPoint(operation), operation.location:
                    for old, new in zip(operation.results, restate(operation), strict=True):
                        old.replace_all_uses_with(new)
                operation.erase()
            elif operation.name == "func.func":
                _make_callable(operation)
            elif operation.name.startswith(_NOT_UPSTREAM) and not operation.name.endswith(".yield"):
                message = f"{operation.location}: error: upstream MLIR has no {operation.name}"
                raise process.Failed(message)
        return module.operation.get_asm(enable_debug_info=True)


def _make_callable(function: Any) -> None:
    """Gives a public function a C interface, and marks its tensors read-only for bufferization."""
    ir = bindings()
    if listing.is_public(function):
        function.attributes["llvm.emit_c_interface"] = ir.UnitAttr.get()
        read_only = {"bufferization.writable": ir.BoolAttr.get(False)}
        function.attributes["arg_attrs"] = ir.ArrayAttr.get(
            [
                ir.DictAttr.get(read_only if isinstance(x.type, ir.RankedTensorType) else {})
                for x in listing.body_of(function).arguments
            ]
        )


def _make(name: str, type: Any, *operands: Any, **attributes: Any) -> Any:
    return bindings().Operation.create(name, [type], operands, attributes).result


def _index(number: int) -> Any:
    ir = bindings()
    index = ir.IndexType.get()
    return _make("arith.constant", index, value=ir.IntegerAttr.get(index, number))


def _reshape(operation: Any) -> list[Any]:
    ir = bindings()
    source, *sizes = operation.operands
    type = operation.result.type
    dynamic = iter(sizes[sum(map(source.type.is_dynamic_dim, range(source.type.rank))) :])
    shape = [
        next(dynamic) if type.is_dynamic_dim(d) else _index(n) for d, n in enumerate(type.shape)
    ]
    shape_type = ir.RankedTensorType.get([type.rank], ir.IndexType.get())
    # A copy, since a slice's strides may not allow the new shape.
    packed = _make(
        "bufferization.alloc_tensor",
        source.type,
        source,
        operandSegmentSizes=ir.DenseI32ArrayAttr.get([0, 1, 0]),
    )
    return [
        _make("tensor.reshape", type, packed, _make("tensor.from_elements", shape_type, *shape))
    ]


def _loop(size: Any, carried: Any, step: Callable[[Any, Any], Any], start: int = 0) -> Any:
    ir = bindings()
    bounds = [_index(start), size, _index(1)]
    loop = ir.Operation.create("scf.for", [carried.type], [*bounds, carried], regions=1)
    body = loop.regions[0].blocks.append(size.type, carried.type)
    with ir.InsertionPoint(body):
        ir.Operation.create("scf.yield", operands=[step(*body.arguments)])
    return loop.result


def _combined(operation: Any, *elements: Any) -> Any:
    """Inlines the op's combiner region on these elements, and returns its result."""
    values = dict(zip(listing.body_of(operation).arguments, elements, strict=True))
    *steps, last = listing.children(operation)
    for step in steps:
        values[step.result] = _make(step.name, step.result.type, *map(values.get, step.operands))
    return values[last.operands[0]]


def _scan(operation: Any) -> list[Any]:
    """Expands a scan to loops. Lowering emits only row scans of a matrix, with unused totals."""
    source, _, totals = operation.operands
    index, element = bindings().IndexType.get(), source.type.element_type
    height, width = (_make("tensor.dim", index, source, _index(d)) for d in (0, 1))

    def scan_row(i: Any, matrix: Any) -> Any:
        def write(j: Any, matrix: Any) -> Any:
            places = _make("arith.subi", index, j, _index(1)), j
            pair = (_make("tensor.extract", element, matrix, i, place) for place in places)
            return _make("tensor.insert", matrix.type, _combined(operation, *pair), matrix, i, j)

        return _loop(width, matrix, write, start=1)

    return [_loop(height, source, scan_row), totals]


def _scatter(operation: Any) -> list[Any]:
    """Expands a scatter to loops. Lowering emits only scatters of whole rows, in order."""
    ir = bindings()
    updates, rows, original = operation.operands
    index, element = ir.IndexType.get(), original.type.element_type
    height, width = (_make("tensor.dim", index, updates, _index(d)) for d in (0, 1))

    def write_row(i: Any, matrix: Any) -> Any:
        row = _make(
            "arith.index_cast", index, _make("tensor.extract", rows.type.element_type, rows, i)
        )

        def write(j: Any, matrix: Any) -> Any:
            new = _make("tensor.extract", element, updates, i, j)
            old = _make("tensor.extract", element, matrix, row, j)
            combined = _combined(operation, new, old)
            return _make("tensor.insert", matrix.type, combined, matrix, row, j)

        return _loop(width, matrix, write)

    return [_loop(height, original, write_row)]


_RESTATEMENTS: dict[str, Callable[[Any], Sequence[Any]]] = {
    "util.optimization_barrier": lambda operation: list(operation.operands),
    "flow.tensor.clone": lambda operation: [operation.operands[0]],
    "flow.tensor.tie_shape": lambda operation: [operation.operands[0]],
    "flow.tensor.splat": lambda x: [_make("tensor.splat", x.result.type, *x.operands)],
    "flow.tensor.reshape": _reshape,
    "iree_linalg_ext.scan": _scan,
    "iree_linalg_ext.scatter": _scatter,
}
