// Layer normalisation over the last dimension. It also returns each row's mean and reciprocal
// standard deviation, as the ATen op does, since the backward pass needs them.
//
//   computation.compile(kernels={"aten.native_layer_norm": "layer_norm.mlir"})

#element = affine_map<(row, column) -> (row, column)>
#row = affine_map<(row, column) -> (row)>
#column = affine_map<(row, column) -> (column)>
#each = affine_map<(row) -> (row)>

func.func @layer_norm(
    %x: tensor<?x?xf32>, %weight: tensor<?xf32>, %bias: tensor<?xf32>,
    %eps: f32 {explorer.argument = "eps"}
) -> (tensor<?x?xf32>, tensor<?x1xf32>, tensor<?x1xf32>) attributes {explorer.flatten} {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %zero = arith.constant 0.0 : f32
  %rows = tensor.dim %x, %c0 : tensor<?x?xf32>
  %columns = tensor.dim %x, %c1 : tensor<?x?xf32>
  %whole_count = arith.index_cast %columns : index to i32
  %count = arith.sitofp %whole_count : i32 to f32
  %per_row = tensor.empty(%rows) : tensor<?xf32>
  %zeros = linalg.fill ins(%zero : f32) outs(%per_row : tensor<?xf32>) -> tensor<?xf32>

  %means = linalg.generic
      {indexing_maps = [#element, #row], iterator_types = ["parallel", "reduction"]}
      ins(%x : tensor<?x?xf32>) outs(%zeros : tensor<?xf32>) {
  ^bb0(%value: f32, %total: f32):
    %share = arith.divf %value, %count : f32
    %sum = arith.addf %share, %total : f32
    linalg.yield %sum : f32
  } -> tensor<?xf32>

  %squares = linalg.generic
      {indexing_maps = [#element, #row, #row], iterator_types = ["parallel", "reduction"]}
      ins(%x, %means : tensor<?x?xf32>, tensor<?xf32>) outs(%zeros : tensor<?xf32>) {
  ^bb0(%value: f32, %mean: f32, %total: f32):
    %centred = arith.subf %value, %mean : f32
    %square = arith.mulf %centred, %centred : f32
    %sum = arith.addf %square, %total : f32
    linalg.yield %sum : f32
  } -> tensor<?xf32>

  %scales = linalg.generic {indexing_maps = [#each, #each], iterator_types = ["parallel"]}
      ins(%squares : tensor<?xf32>) outs(%per_row : tensor<?xf32>) {
  ^bb0(%square: f32, %unused: f32):
    %variance = arith.divf %square, %count : f32
    %padded = arith.addf %variance, %eps : f32
    %scale = math.rsqrt %padded : f32
    linalg.yield %scale : f32
  } -> tensor<?xf32>

  %empty = tensor.empty(%rows, %columns) : tensor<?x?xf32>
  %result = linalg.generic
      {indexing_maps = [#element, #row, #row, #column, #column, #element],
       iterator_types = ["parallel", "parallel"]}
      ins(%x, %means, %scales, %weight, %bias
          : tensor<?x?xf32>, tensor<?xf32>, tensor<?xf32>, tensor<?xf32>, tensor<?xf32>)
      outs(%empty : tensor<?x?xf32>) {
  ^bb0(%value: f32, %mean: f32, %scale: f32, %gain: f32, %offset: f32, %unused: f32):
    %centred = arith.subf %value, %mean : f32
    %normal = arith.mulf %centred, %scale : f32
    %scaled = arith.mulf %normal, %gain : f32
    %shifted = arith.addf %scaled, %offset : f32
    linalg.yield %shifted : f32
  } -> tensor<?x?xf32>

  %mean_column = tensor.expand_shape %means [[0, 1]] output_shape [%rows, 1]
      : tensor<?xf32> into tensor<?x1xf32>
  %scale_column = tensor.expand_shape %scales [[0, 1]] output_shape [%rows, 1]
      : tensor<?xf32> into tensor<?x1xf32>
  return %result, %mean_column, %scale_column : tensor<?x?xf32>, tensor<?x1xf32>, tensor<?x1xf32>
}
