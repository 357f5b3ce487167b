// A matrix product in 8x8 tiles. The operands are padded with zeros to whole tiles. Three outer
// loops (M, N, K) then walk over the tiles, and three inner ones (m, n, k) within them.
//
//   computation.compile(kernels={"aten.mm": "matmul.mlir"})

#tiles = affine_map<()[size] -> (size ceildiv 8)>
#missing = affine_map<()[size] -> ((size ceildiv 8) * 8 - size)>
#left = affine_map<(M, m, N, n, K, k) -> (M, m, K, k)>
#right = affine_map<(M, m, N, n, K, k) -> (K, k, N, n)>
#result = affine_map<(M, m, N, n, K, k) -> (M, m, N, n)>

func.func private @tiled(%matrix: tensor<?x?xf32>) -> tensor<?x8x?x8xf32> {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %zero = arith.constant 0.0 : f32
  %rows = tensor.dim %matrix, %c0 : tensor<?x?xf32>
  %columns = tensor.dim %matrix, %c1 : tensor<?x?xf32>
  %below = affine.apply #missing()[%rows]
  %beside = affine.apply #missing()[%columns]
  %padded = tensor.pad %matrix low[0, 0] high[%below, %beside] {
  ^bb0(%row: index, %column: index):
    tensor.yield %zero : f32
  } : tensor<?x?xf32> to tensor<?x?xf32>
  %down = affine.apply #tiles()[%rows]
  %across = affine.apply #tiles()[%columns]
  %tiled = tensor.expand_shape %padded [[0, 1], [2, 3]] output_shape [%down, 8, %across, 8]
      : tensor<?x?xf32> into tensor<?x8x?x8xf32>
  return %tiled : tensor<?x8x?x8xf32>
}

func.func @matmul(%a: tensor<?x?xf32>, %b: tensor<?x?xf32>) -> tensor<?x?xf32> {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %zero = arith.constant 0.0 : f32
  %rows = tensor.dim %a, %c0 : tensor<?x?xf32>
  %columns = tensor.dim %b, %c1 : tensor<?x?xf32>
  %down = affine.apply #tiles()[%rows]
  %across = affine.apply #tiles()[%columns]
  %a_tiled = func.call @tiled(%a) : (tensor<?x?xf32>) -> tensor<?x8x?x8xf32>
  %b_tiled = func.call @tiled(%b) : (tensor<?x?xf32>) -> tensor<?x8x?x8xf32>

  %empty = tensor.empty(%down, %across) : tensor<?x8x?x8xf32>
  %zeros = linalg.fill ins(%zero : f32) outs(%empty : tensor<?x8x?x8xf32>) -> tensor<?x8x?x8xf32>
  %c_tiled = linalg.generic
      {indexing_maps = [#left, #right, #result],
       iterator_types = ["parallel", "parallel", "parallel", "parallel", "reduction", "reduction"]}
      ins(%a_tiled, %b_tiled : tensor<?x8x?x8xf32>, tensor<?x8x?x8xf32>)
      outs(%zeros : tensor<?x8x?x8xf32>) {
  ^bb0(%x: f32, %y: f32, %total: f32):
    %product = arith.mulf %x, %y : f32
    %sum = arith.addf %product, %total : f32
    linalg.yield %sum : f32
  } -> tensor<?x8x?x8xf32>

  %padded = tensor.collapse_shape %c_tiled [[0, 1], [2, 3]]
      : tensor<?x8x?x8xf32> into tensor<?x?xf32>
  %c = tensor.extract_slice %padded[0, 0] [%rows, %columns] [1, 1]
      : tensor<?x?xf32> to tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}
