"""Has a CPU program take its buffers from the device's allocator, which the session pools.

The pool behind IREE's queues looks for room only in the last few slabs that had some, so it grows
without bound when many results are freed at once. And it maps each buffer of over 64 MB afresh in
every call, whose page faults can take longer than the kernels do.
"""

from __future__ import annotations

from explorer.compiler.iree.repairs import printed
from explorer.compiler.iree.spirv.kernels import build, replace, within
from explorer.compiler.mlir_tools import IREE, MlirModule, bindings

PHASE = "hal"


def from_allocator(mlir: str) -> MlirModule:
    """Takes the IR of `PHASE`. A buffer is then freed with its last reference, and a queue treats
    its `dealloca` as a barrier."""
    ir = bindings()
    with (module := IREE.parse(mlir)).context:
        no_flags = ir.IntegerAttr.get(ir.IntegerType.get_signless(64), 0)
        for op in within(module.operation, "hal.device.queue.alloca"):
            device, affinity, wait, signal, _, *type_usage_and_size = op.operands
            with ir.InsertionPoint(op), op.location:
                allocator = build("hal.device.allocator", ir.Type.parse("!hal.allocator"), device)
                operands = allocator, affinity, *type_usage_and_size
                buffer = build("hal.allocator.allocate", op.result.type, *operands)
                build(
                    "hal.device.queue.barrier", None, device, affinity, wait, signal, flags=no_flags
                )
                replace(op, buffer)
    return printed(module)
