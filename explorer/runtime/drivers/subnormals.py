"""Makes IREE's CPU workers keep subnormal numbers, as eager's threads do.

Each worker sets its processor to flush them, once, as it starts, and no option stops that. But a
kernel runs on the worker's own thread, and can set it back.
"""

from __future__ import annotations

import platform

from explorer.runtime.drivers import prebuilt
from explorer.runtime.drivers.remote import RemoteSession
from explorer.runtime.drivers.session import Session

_RESET_X86 = """%one = llvm.mlir.constant(1 : i32) : i32
        %defaults = llvm.mlir.constant(0x1F80 : i32) : i32
        %slot = llvm.alloca %one x i32 : (i32) -> !llvm.ptr
        llvm.store %defaults, %slot : i32, !llvm.ptr
        llvm.call_intrinsic "llvm.x86.sse.ldmxcsr"(%slot) : (!llvm.ptr) -> ()"""
_RESET = 'llvm.call_intrinsic "llvm.reset.fpmode"() : () -> ()'  # on x86 it would call libc

# A workgroup holds its worker until all have come, so each worker gets one. If some stay away for
# seconds, the first to give up says so, which lets the others go too.
_MODULE = """
#layout = #hal.pipeline.layout<constants = 1, bindings = [#hal.pipeline.binding<storage_buffer>]>
module @keep_subnormals {
  hal.executable.source private @workers {
    hal.executable.export public @reset ordinal(0) layout(#layout)
        count(%device: !hal.device) -> (index, index, index) {
      %many = arith.constant 65536 : index
      %one = arith.constant 1 : index
      hal.return %many, %one, %one : index, index, index
    }
    builtin.module {
      func.func @reset() {
        RESET
        %arrived = arith.constant 0 : index
        %gave_up = arith.constant 1 : index
        %c0 = arith.constant 0 : i32
        %c1 = arith.constant 1 : i32
        %patience = arith.constant 500000000 : i32
        %workers = hal.interface.constant.load layout(#layout) ordinal(0) : i32
        %counts = hal.interface.binding.subspan layout(#layout) binding(0) : memref<2xi32>
        memref.atomic_rmw addi %c1, %counts[%arrived] : (i32, memref<2xi32>) -> i32
        scf.while (%turn = %c0) : (i32) -> i32 {
          %is_late = arith.cmpi sge, %turn, %patience : i32
          %late = arith.extui %is_late : i1 to i32
          %failed = memref.atomic_rmw addi %late, %counts[%gave_up] : (i32, memref<2xi32>) -> i32
          %here = memref.atomic_rmw addi %c0, %counts[%arrived] : (i32, memref<2xi32>) -> i32
          %some_missing = arith.cmpi slt, %here, %workers : i32
          %in_time = arith.cmpi eq, %failed, %c0 : i32
          %waits = arith.andi %some_missing, %in_time : i1
          scf.condition(%waits) %turn : i32
        } do {
        ^bb0(%turn: i32):
          %next = arith.addi %turn, %c1 : i32
          scf.yield %next : i32
        }
        return
      }
    }
  }
  util.global private mutable @gave_up : i32
  util.initializer {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %device = hal.devices.get %c0 : !hal.device
    %ok, %workers = hal.device.query<%device : !hal.device>
        key("hal.dispatch" :: "concurrency") : i1, i32
    %zeros = arith.constant dense<0> : tensor<2xi32>
    %counts = flow.dispatch @workers::@reset(%workers, %zeros) : (i32, tensor<2xi32>) -> %zeros
    %gave_up = flow.tensor.load %counts[%c1] : tensor<2xi32>
    util.global.store %gave_up, @gave_up : i32
    util.return
  }
  util.func public @has_failed() -> i32 {
    %gave_up = util.global.load @gave_up : i32
    util.return %gave_up : i32
  }
}
"""
SOURCE = _MODULE.replace(
    "RESET", _RESET_X86 if platform.machine() in ("x86_64", "AMD64") else _RESET
)


def module() -> bytes:
    """Returns a module that resets the workers as it is loaded."""
    return prebuilt.binary("subnormals", SOURCE)


def keep(session: Session | RemoteSession) -> None:
    context = session.new_context()
    loaded = session.register(context, module())
    if session.invoke(context, session.lookup(loaded, "has_failed"), []) != [0]:
        raise RuntimeError("some of them did not answer")
