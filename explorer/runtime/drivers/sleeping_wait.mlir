// A vkWaitSemaphores that sleeps. `install` takes the driver's own, and gives this one's address.
#layout = #hal.pipeline.layout<bindings = [#hal.pipeline.binding<storage_buffer>]>
// VkSemaphoreWaitInfo: type, next, flags, count, semaphores, values
!WaitInfo = !llvm.struct<(i32, ptr, i32, i32, ptr, ptr)>

module @sleeping_wait {
  hal.executable.source private @native {
    hal.executable.export public @swap ordinal(0) layout(#layout)
        count(%device: !hal.device) -> (index, index, index) {
      %one = arith.constant 1 : index
      hal.return %one, %one, %one : index, index, index
    }
    builtin.module {
      llvm.mlir.global internal @drivers_wait(0 : i64) : i64

      // Calls its last argument with the others. IREE's pipeline refuses an indirect call.
      llvm.func @call(%device: !llvm.ptr, %info: !llvm.ptr, %timeout: i64, %callee: !llvm.ptr) -> i32
          attributes {sym_visibility = "private", no_inline, passthrough = ["naked"]} {
        llvm.inline_asm has_side_effects "jmp *%rcx", "~{memory}" : () -> ()
        llvm.unreachable
      }

      llvm.func @wait(%device: !llvm.ptr, %info: !llvm.ptr, %timeout: i64) -> i32
          attributes {sym_visibility = "private"} {
        %zero = llvm.mlir.constant(0 : i64) : i64
        %one = llvm.mlir.constant(1 : i32) : i32  // which is also VK_SEMAPHORE_WAIT_ANY_BIT
        %timed_out = llvm.mlir.constant(2 : i32) : i32
        %nap = llvm.mlir.constant(250000 : i64) : i64  // nanoseconds
        %slot = llvm.mlir.addressof @drivers_wait : !llvm.ptr
        %wait = llvm.load %slot : !llvm.ptr -> !llvm.ptr
        %all = llvm.load %info : !llvm.ptr -> !WaitInfo
        %only_first = llvm.insertvalue %one, %all[3] : !WaitInfo
        %first = llvm.alloca %one x !WaitInfo : (i32) -> !llvm.ptr
        llvm.store %only_first, %first : !WaitInfo, !llvm.ptr
        %flags = llvm.extractvalue %all[2] : !WaitInfo
        %is_any = llvm.icmp "eq" %flags, %one : i32
        llvm.cond_br %is_any, ^poll(%timeout : i64), ^as_given
      ^as_given:
        %plain = llvm.call @call(%device, %info, %timeout, %wait)
            : (!llvm.ptr, !llvm.ptr, i64, !llvm.ptr) -> i32
        llvm.return %plain : i32
      ^poll(%left: i64):
        %status = llvm.call @call(%device, %info, %zero, %wait)
            : (!llvm.ptr, !llvm.ptr, i64, !llvm.ptr) -> i32
        %is_pending = llvm.icmp "eq" %status, %timed_out : i32
        %has_time = llvm.icmp "ne" %left, %zero : i64
        %goes_on = llvm.and %is_pending, %has_time : i1
        llvm.cond_br %goes_on, ^sleep, ^done
      ^sleep:  // on the first semaphore, which is the one that a finished run signals
        %span = llvm.intr.umin(%left, %nap) : (i64, i64) -> i64
        %slept = llvm.call @call(%device, %first, %span, %wait)
            : (!llvm.ptr, !llvm.ptr, i64, !llvm.ptr) -> i32
        %rest = llvm.sub %left, %span : i64
        llvm.br ^poll(%rest : i64)
      ^done:
        llvm.return %status : i32
      }

      func.func @swap() {
        %c0 = arith.constant 0 : index
        %address = hal.interface.binding.subspan layout(#layout) binding(0) : memref<1xi64>
        %theirs = memref.load %address[%c0] : memref<1xi64>
        %slot = llvm.mlir.addressof @drivers_wait : !llvm.ptr
        llvm.store %theirs, %slot : i64, !llvm.ptr
        %function = llvm.mlir.addressof @wait : !llvm.ptr
        %ours = llvm.ptrtoint %function : !llvm.ptr to i64
        memref.store %ours, %address[%c0] : memref<1xi64>
        return
      }
    }
  }

  util.func public @install(%theirs: i64) -> i64 {
    %c0 = arith.constant 0 : index
    %given = flow.tensor.splat %theirs : tensor<1xi64>
    %swapped = flow.dispatch @native::@swap(%given) : (tensor<1xi64>) -> %given
    %ours = flow.tensor.load %swapped[%c0] : tensor<1xi64>
    util.return %ours : i64
  }
}
