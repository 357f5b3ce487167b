// Softmax over the last dimension in two passes, not three: the first finds each row's maximum
// and its sum of exponentials together, rescaling the sum whenever the maximum grows.
//
//   computation.compile(kernels={"aten._softmax": "softmax.mlir"})

#element = affine_map<(row, column) -> (row, column)>
#row = affine_map<(row, column) -> (row)>

func.func @softmax(%x: tensor<?x?xf32>) -> tensor<?x?xf32>
    attributes {explorer.flatten, explorer.requires = {dim = -1}} {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %zero = arith.constant 0.0 : f32
  // Finite, so that a masked element never computes -inf - -inf.
  %lowest = arith.constant -3.40282347E+38 : f32
  %rows = tensor.dim %x, %c0 : tensor<?x?xf32>
  %columns = tensor.dim %x, %c1 : tensor<?x?xf32>

  %per_row = tensor.empty(%rows) : tensor<?xf32>
  %no_peak = linalg.fill ins(%lowest : f32) outs(%per_row : tensor<?xf32>) -> tensor<?xf32>
  %no_total = linalg.fill ins(%zero : f32) outs(%per_row : tensor<?xf32>) -> tensor<?xf32>
  %peaks, %totals = linalg.generic
      {indexing_maps = [#element, #row, #row], iterator_types = ["parallel", "reduction"]}
      ins(%x : tensor<?x?xf32>) outs(%no_peak, %no_total : tensor<?xf32>, tensor<?xf32>) {
  ^bb0(%value: f32, %old_peak: f32, %old_total: f32):
    %peak = arith.maximumf %old_peak, %value : f32
    %drop = arith.subf %old_peak, %peak : f32
    %rescale = math.exp %drop : f32
    %shifted = arith.subf %value, %peak : f32
    %power = math.exp %shifted : f32
    %kept = arith.mulf %old_total, %rescale : f32
    %total = arith.addf %kept, %power : f32
    linalg.yield %peak, %total : f32, f32
  } -> (tensor<?xf32>, tensor<?xf32>)

  %empty = tensor.empty(%rows, %columns) : tensor<?x?xf32>
  %result = linalg.generic
      {indexing_maps = [#element, #row, #row, #element], iterator_types = ["parallel", "parallel"]}
      ins(%x, %peaks, %totals : tensor<?x?xf32>, tensor<?xf32>, tensor<?xf32>)
      outs(%empty : tensor<?x?xf32>) {
  ^bb0(%value: f32, %peak: f32, %total: f32, %unused: f32):
    %shifted = arith.subf %value, %peak : f32
    %power = math.exp %shifted : f32
    %share = arith.divf %power, %total : f32
    linalg.yield %share : f32
  } -> tensor<?x?xf32>
  return %result : tensor<?x?xf32>
}
