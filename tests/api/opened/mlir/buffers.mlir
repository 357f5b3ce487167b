func.func private @square(%from: memref<8xf32>, %to: memref<8xf32>) {
  affine.for %i = 0 to 8 {
    %x = affine.load %from[%i] : memref<8xf32>
    %y = arith.mulf %x, %x : f32
    affine.store %y, %to[%i] : memref<8xf32>
  }
  return
}
func.func @main(%in: memref<8xf32>, %out: memref<8xf32>) {
  %scratch = memref.alloc() : memref<8xf32>
  call @square(%in, %scratch) : (memref<8xf32>, memref<8xf32>) -> ()
  linalg.exp ins(%scratch : memref<8xf32>) outs(%out : memref<8xf32>)
  memref.dealloc %scratch : memref<8xf32>
  return
}
