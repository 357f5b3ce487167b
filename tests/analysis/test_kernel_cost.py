"""FLOPs that are counted from loops, against the same loops in Python."""

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import explorer
from explorer.analysis.kernels import kernel_cost
from explorer.compiler import listing
from explorer.compiler.mlir_tools import MlirModule

TILED = """
func.func @mm(%a: tensor<32x16xf32>, %b: tensor<16x16xf32>) -> tensor<32x16xf32> {
  %c0 = arith.constant 0 : index
  %c8 = arith.constant 8 : index
  %c32 = arith.constant 32 : index
  %zeros = arith.constant dense<0.0> : tensor<32x16xf32>
  %c = scf.for %i = %c0 to %c32 step %c8 iter_args(%out = %zeros) -> tensor<32x16xf32> {
    %rows = tensor.extract_slice %a[%i, 0] [8, 16] [1, 1] : tensor<32x16xf32> to tensor<8x16xf32>
    %start = arith.constant dense<0.0> : tensor<8x16xf32>
    %tile = linalg.matmul ins(%rows, %b : tensor<8x16xf32>, tensor<16x16xf32>)
      outs(%start : tensor<8x16xf32>) -> tensor<8x16xf32>
    %next = tensor.insert_slice %tile into %out[%i, 0] [8, 16] [1, 1]
      : tensor<8x16xf32> into tensor<32x16xf32>
    scf.yield %next : tensor<32x16xf32>
  }
  return %c : tensor<32x16xf32>
}"""
KERNEL = """
func.func @kernel(%binding: !stream.binding, %n: index) attributes {{translation_info =
    #iree_codegen.translation_info<pipeline = #iree_gpu.spirv_pipeline<BaseLowering>
    workgroup_size = [4, 2, 1]>}} {{
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c4 = arith.constant 4 : index
  %memory = stream.binding.subspan %binding[%c0] : !stream.binding -> memref<?xf32>{{%n}}
  %x = memref.load %memory[%c0] : memref<?xf32>
  %y = memref.load %memory[%c1] : memref<?xf32>
  %v = vector.broadcast %x : f32 to vector<8xf32>
  %w = vector.broadcast %y : f32 to vector<8xf32>
  %group = stream.dispatch.workgroup.id[0] : index
  %thread = gpu.thread_id x
  %first = arith.muli %group, %c4 : index
  %row = arith.addi %first, %thread : index
  {}
  return
}}"""
N, ROWS = 10, [row for row in range(3 * 4) for _ in range(2)]  # of each thread of each workgroup
LOOPS = {
    "straight": ("%z = math.exp %v : vector<8xf32>", 8 * len(ROWS), 0),
    "bounds check": (
        """%inside = arith.cmpi ult, %row, %n : index
        scf.if %inside { %z = arith.addf %x, %y : f32 }""",
        sum(row < N for row in ROWS),
        0,
    ),
    "triangle": (
        """scf.for %i = %row to %n step %c1 {
          scf.for %j = %c0 to %i step %c4 { %z = arith.mulf %x, %y : f32 }
        }""",
        sum(1 for row in ROWS for i in range(row, N) for _ in range(0, i, 4)),
        0,
    ),
    "ragged tiles": (
        """affine.for %i = 0 to %n step 4 {
          %size = affine.min affine_map<(i)[n] -> (4, n - i)>(%i)[%n]
          scf.forall (%j) in (%size) { %z = arith.negf %x : f32 }
        }""",
        N * len(ROWS),
        0,
    ),
    "microkernel": (
        """%sum = scf.for %k = %c0 to %n step %c1 iter_args(%total = %v) -> vector<8xf32> {
          %next = vector.fma %v, %w, %total : vector<8xf32>
          scf.yield %next : vector<8xf32>
        }
        %z = vector.reduction <add>, %sum : vector<8xf32> into f32""",
        (16 * N + 8) * len(ROWS),
        16 * N * len(ROWS),
    ),
    "branch on data": (
        """%less = arith.cmpf olt, %x, %y : f32
        scf.if %less { %z = arith.addf %x, %y : f32 }""",
        None,
        0,
    ),
    "bound from data": (
        """%whole = arith.fptosi %x : f32 to i32
        %stop = arith.index_cast %whole : i32 to index
        scf.for %i = %c0 to %stop step %c1 { %z = arith.addf %x, %y : f32 }""",
        None,
        0,
    ),
}


@pytest.mark.parametrize("name", LOOPS)
def test_a_handwritten_kernel_is_counted_over_its_loops_threads_and_workgroups(name):
    body, flops, matmul_flops = LOOPS[name]
    module = MlirModule(KERNEL.format(body)).parse()
    (function,) = listing.children(module.operation)
    assert kernel_cost.of_kernel(function, [N], (3, 1, 1)) == (flops, matmul_flops, 4 * N)


@pytest.mark.parametrize("target", ["cpu", "mlir-jit"])
def test_a_loop_in_a_users_kernel_is_counted_for_each_iteration(target):
    computation = explorer.trace(torch.mm, torch.ones(32, 16), torch.ones(16, 16))
    dispatches = computation.lower(target, kernels={"aten.mm": TILED}).dispatches
    assert sum(x.flops for x in dispatches) == 2 * 32 * 16 * 16
    assert sum(x.matmul_flops for x in dispatches) == 2 * 32 * 16 * 16


@pytest.mark.parametrize(
    ("layer", "size"),
    [
        (lambda: nn.ConvTranspose2d(8, 8, 4), 4),
        (lambda: nn.ConvTranspose2d(128, 64, 4, 2, 1), 8),
        (lambda: nn.ConvTranspose2d(64, 64, 3, 2, 1, output_padding=1), 16),
    ],
    ids=["stride 1", "even", "odd"],
)
@pytest.mark.long_cases("odd")
def test_a_transposed_convolution_has_pytorchs_matmul_flops(layer, size):
    model = layer()
    x = torch.ones(1, model.in_channels, size, size)
    with FlopCounterMode(display=False) as counter:
        model(x)
    dispatches = explorer.trace(model, x).lower("cpu").dispatches
    assert sum(x.matmul_flops for x in dispatches) == counter.get_total_flops()
    assert all(x.flops >= x.matmul_flops for x in dispatches)
