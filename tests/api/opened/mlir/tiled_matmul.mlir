func.func @matmul(%a: tensor<128x64xf32>, %b: tensor<64x96xf32>, %c: tensor<128x96xf32>) -> tensor<128x96xf32> {
  %c0 = arith.constant 0 : index
  %c32 = arith.constant 32 : index
  %c96 = arith.constant 96 : index
  %c128 = arith.constant 128 : index
  %all = scf.for %i = %c0 to %c128 step %c32 iter_args(%rows = %c) -> tensor<128x96xf32> {
    %row = scf.for %j = %c0 to %c96 step %c32 iter_args(%acc = %rows) -> tensor<128x96xf32> {
      %x = tensor.extract_slice %a[%i, 0] [32, 64] [1, 1] : tensor<128x64xf32> to tensor<32x64xf32>
      %y = tensor.extract_slice %b[0, %j] [64, 32] [1, 1] : tensor<64x96xf32> to tensor<64x32xf32>
      %z = tensor.extract_slice %acc[%i, %j] [32, 32] [1, 1] : tensor<128x96xf32> to tensor<32x32xf32>
      %tile = linalg.matmul ins(%x, %y : tensor<32x64xf32>, tensor<64x32xf32>) outs(%z : tensor<32x32xf32>) -> tensor<32x32xf32>
      %next = tensor.insert_slice %tile into %acc[%i, %j] [32, 32] [1, 1] : tensor<32x32xf32> into tensor<128x96xf32>
      scf.yield %next : tensor<128x96xf32>
    }
    scf.yield %row : tensor<128x96xf32>
  }
  return %all : tensor<128x96xf32>
}
