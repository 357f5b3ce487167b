func.func @main(%x: tensor<64xf32>) -> tensor<64xf32> {
  %empty = tensor.empty() : tensor<64xf32>
  %y = scf.forall (%i) in (4) shared_outs(%out = %empty) -> tensor<64xf32> {
    %at = affine.apply affine_map<(d) -> (d * 16)>(%i)
    %tile = tensor.extract_slice %x[%at] [16] [1] : tensor<64xf32> to tensor<16xf32>
    %raised = math.exp %tile : tensor<16xf32>
    scf.forall.in_parallel {
      tensor.parallel_insert_slice %raised into %out[%at] [16] [1] : tensor<16xf32> into tensor<64xf32>
    }
  }
  return %y : tensor<64xf32>
}
