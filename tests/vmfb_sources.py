"""Small IREE modules that explorer did not lower, for tests of load_vmfb and call logs."""

import functools

from explorer.compiler import process
from explorer.runtime.devices import open_device

ARITHMETIC = """
module @arithmetic {
  func.func @add(%a: tensor<?xf32>, %b: tensor<?xf32>) -> tensor<?xf32> {
    %0 = arith.addf %a, %b : tensor<?xf32>
    return %0 : tensor<?xf32>
  }
  func.func @name(%n: i32 {iree.abi.name = "count"}, %x: f32, %flag: i1, %wide: i64, %narrow: i8)
      -> (i32, f32, i1, i64, i8) {
    %twice = arith.addi %narrow, %narrow : i8
    return %n, %x, %flag, %wide, %twice : i32, f32, i1, i64, i8
  }
  func.func @boxed(%n: tensor<i32>, %flag: tensor<i1>, %bytes: tensor<2xui8>, %x: tensor<f16>)
      -> (tensor<i32>, tensor<i1>, tensor<2xui8>, tensor<f16>) {
    return %n, %flag, %bytes, %x : tensor<i32>, tensor<i1>, tensor<2xui8>, tensor<f16>
  }
  func.func @exotic(%z: tensor<1xcomplex<f32>>, %u: tensor<1xui32>, %b: tensor<1xbf16>, %h: f16)
      -> (tensor<1xcomplex<f32>>, tensor<1xui32>, tensor<1xbf16>, f16) {
    return %z, %u, %b, %h : tensor<1xcomplex<f32>>, tensor<1xui32>, tensor<1xbf16>, f16
  }
  func.func @nothing() { return }
}
"""

COUNTER = """
module @counter {
  util.global private mutable @count = 0 : i32
  func.func private @arithmetic.add(tensor<?xf32>, tensor<?xf32>) -> tensor<?xf32>
  func.func @double(%x: tensor<?xf32>) -> (tensor<?xf32>, i32) {
    %0 = func.call @arithmetic.add(%x, %x) : (tensor<?xf32>, tensor<?xf32>) -> tensor<?xf32>
    %one = arith.constant 1 : i32
    %old = util.global.load @count : i32
    %new = arith.addi %old, %one : i32
    util.global.store %new, @count : i32
    return %0, %new : tensor<?xf32>, i32
  }
}
"""


@functools.cache
def compiled(text, device="vmvx", *flags):
    command = [process.tool("iree-compile"), "-", *open_device(device).target.flags, *flags]
    return process.output_of(command, text)
