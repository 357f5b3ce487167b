"""Finds the SPIR-V kernels of a module after the phase `executable-targets`, and builds ops."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from explorer.compiler.mlir_tools import bindings

LOAD, STORE, BRANCH = "spirv.Load", "spirv.Store", "spirv.Branch"
LOOP, SELECTION = "spirv.mlir.loop", "spirv.mlir.selection"
_POINTER_STEPS = ("spirv.AccessChain", "spirv.Bitcast")


@dataclass(frozen=True)
class SpirvKernel:
    function: Any
    export: Any  # its region computes the number of workgroups
    size_mode: Any  # the spirv.ExecutionMode that has the workgroup's size

    @property
    def name(self) -> str:
        return self.function.attributes["sym_name"].value

    @property
    def workgroup_size(self) -> list[int]:
        return [size.value for size in self.size_mode.attributes["values"]]

    def resize_workgroup(self, sizes: Sequence[int]) -> None:
        self.size_mode.attributes["values"] = array_of(sizes)

    def ops(self, *names: str) -> list[Any]:
        return within(self.function, *names)

    def loads_of(self, builtin: str) -> list[Any]:
        """Returns the values that are loaded from a built-in variable, such as WorkgroupId."""
        return [op.result for op in self.ops(LOAD) if is_builtin(op.operands[0], builtin)]


def kernels_of(module: Any) -> Iterator[SpirvKernel]:
    """Yields the kernels. One with no export or workgroup size raises, so none goes unrepaired."""
    local_size = bindings().Attribute.parse("#spirv.execution_mode<LocalSize>")
    for variant in within(module.operation, "hal.executable.variant"):
        parts = within(variant, "hal.executable.export", "spirv.ExecutionMode", "spirv.func")
        exports, modes, functions = (dict[str, Any]() for _ in range(3))
        for op in parts:
            if op.name == "spirv.ExecutionMode":
                if op.attributes["execution_mode"] == local_size:
                    modes[op.attributes["fn"].value] = op
            else:
                table = functions if op.name == "spirv.func" else exports
                table[op.attributes["sym_name"].value] = op
        yield from (SpirvKernel(functions[name], exports[name], modes[name]) for name in exports)


def within(root: Any, *names: str) -> list[Any]:
    """Returns `root` and the ops inside it, in order; given `names`, only the ops of those."""
    ir, found = bindings(), []

    def visit(op: Any) -> Any:
        if not names or op.name in names:
            found.append(op)
        return ir.WalkResult.ADVANCE

    root.walk(visit, ir.WalkOrder.PRE_ORDER)
    return found


def ops_of(block: Any) -> list[Any]:
    return [op.operation for op in block]


def maker(value: Any) -> Any:
    """Returns the op that defines the value, or None for a block's argument."""
    return getattr(value.owner, "operation", None)


def made_by(value: Any, *names: str) -> Any:
    return op if (op := maker(value)) is not None and op.name in names else None


def constant_of(value: Any) -> int | None:
    op = made_by(value, "spirv.Constant", "arith.constant")
    attribute = op.attributes["value"] if op is not None else None
    return attribute.value if isinstance(attribute, bindings().IntegerAttr) else None


def variable_of(pointer: Any) -> str | None:
    """Returns the name of the global variable that a pointer points into, if it is known."""
    while (op := made_by(pointer, *_POINTER_STEPS)) is not None:
        pointer = op.operands[0]
    op = made_by(pointer, "spirv.mlir.addressof")
    return None if op is None else op.attributes["variable"].value


def is_builtin(pointer: Any, builtin: str) -> bool:
    return variable_of(pointer) == f"__builtin__{builtin}__"


def storage_class(access: Any) -> str:
    """Returns the storage class of a load or a store. The bindings have no pointer type."""
    return str(access.operands[0].type).removesuffix(">").rpartition(", ")[2]


# These build ops at the present insertion point and location.


def build(name: str, type: Any, *operands: Any, **attributes: Any) -> Any:
    """Returns the op's result, or the op itself if it is given no type."""
    op = bindings().Operation.create(name, [type] if type else [], operands, attributes)
    return op.result if type else op


def constant(type: Any, number: float) -> Any:
    ir = bindings()
    attribute = ir.FloatAttr if isinstance(number, float) else ir.IntegerAttr
    value = attribute.get(getattr(type, "element_type", type), number)
    if isinstance(type, ir.VectorType):
        value = ir.DenseElementsAttr.get_splat(type, value)
    return build("spirv.Constant", type, value=value)


def array_of(numbers: Sequence[int]) -> Any:
    ir = bindings()
    i32 = ir.IntegerType.get_signless(32)
    return ir.ArrayAttr.get([ir.IntegerAttr.get(i32, n) for n in numbers])


def build_if(condition: Any, returns: bool = False) -> Any:
    """Builds a selection with an empty body, and returns the terminator of that body."""
    ir = bindings()
    control = {"selection_control": ir.Attribute.parse("#spirv.selection_control<None>")}
    blocks = ir.Operation.create(SELECTION, attributes=control, regions=1).regions[0].blocks
    header, body, merge = (blocks.append() for _ in range(3))
    segments = {"operandSegmentSizes": ir.DenseI32ArrayAttr.get([1, 0, 0])}
    with ir.InsertionPoint(header):
        ir.Operation.create("spirv.BranchConditional", [], [condition], segments, [body, merge])
    with ir.InsertionPoint(merge):
        build("spirv.mlir.merge", None)
    with ir.InsertionPoint(body):
        if returns:
            return build("spirv.Return", None)
        return ir.Operation.create(BRANCH, successors=[merge])


def replace(op: Any, value: Any) -> None:
    op.result.replace_all_uses_with(value)
    op.erase()
