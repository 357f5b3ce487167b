// RUN: mlir-opt %s | mlir-cpu-runner -e entry -entry-point-result=void | FileCheck %s
func.func private @printMemrefF32(memref<*xf32>) attributes {llvm.emit_c_interface}
func.func private @printF32(f32)

func.func @entry() {
  %half = arith.constant 0.5 : f32
  %row = memref.alloc() : memref<3xf32>
  linalg.fill ins(%half : f32) outs(%row : memref<3xf32>)
  %any = memref.cast %row : memref<3xf32> to memref<*xf32>
  call @printMemrefF32(%any) : (memref<*xf32>) -> ()
  call @printF32(%half) : (f32) -> ()
  %pair = arith.constant dense<[7, 9]> : vector<2xi32>
  vector.print %pair : vector<2xi32>
  memref.dealloc %row : memref<3xf32>
  return
}
