// RUN: mlir-opt %s -split-input-file -verify-diagnostics

// -----

#map = affine_map<(d0) -> (d0)>
func.func @f(%x: tensor<4xf32>) -> tensor<4xf32> {
  %y = math.exp %x : tensor<4xf32>
  return %y : tensor<4xf32>
}

// -----

func.func @wrong(%x: f32) -> i32 {
  // expected-error @+1 {{doesn't match function result type}}
  return %x : f32
}

// -----

#map = affine_map<(d0, d1) -> (d1)>
func.func @f(%x: tensor<4xf32>) -> tensor<4xf32> {
  %y = math.tanh %x : tensor<4xf32>
  return %y : tensor<4xf32>
}
