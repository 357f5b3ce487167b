"""Why two ops did not fuse, and which step changed the answer."""

import re

import pytest
import torch
import torch.nn.functional as F

import explorer

A = torch.randn(64, 64)
DEMOTE = "iree-input-conversion-demote-f64-to-f32"


def shared(a):
    y = a @ a
    return y @ a, a @ y


@pytest.mark.parametrize(
    ("function", "kind"),
    [
        (lambda a: a.exp() @ a, "product"),
        (lambda a: (a @ a).amax(0), "two reductions"),
        (lambda a: a.sum(0)[:, None] * torch.ones(3, 1, 5), "reduction"),
        (shared, "several users"),
        (lambda a: F.pad(a @ a, (1, 1)).exp() @ torch.ones(66, 3), "update"),
        (lambda a: a.exp(), "result"),
        (lambda a: explorer.python_op(torch.neg)(a.exp()), "host"),
    ],
)
def test_a_boundary_has_its_reason_at_the_users_line(function, kind):
    boundary = explorer.trace(function, A).lower("cpu").dispatches[0].boundary
    assert boundary.kind == kind and boundary.source.file == __file__
    assert boundary.source.place in boundary and boundary.remedy is None


def test_the_change_that_a_boundary_suggests_fuses():
    computation = explorer.trace(lambda a: (a @ a).cos(), torch.randn(256, 256))
    (product,) = (x for x in computation.lower("avx2").dispatches if x.matmul_flops)
    assert product.boundary.kind == "own kernel" and "optimize=False" in product.boundary.remedy
    (fused,) = computation.lower("avx2", optimize=False).dispatches
    assert [op.name for op in fused.ops] == ["aten.mm", "aten.cos"]


def test_verify_names_the_pass_that_changed_the_answer():
    computation = explorer.trace(lambda x: ((x.double() + 1e9) - 1e9).float(), A)
    stage = computation.compile("cpu").stages["linalg"]
    found = stage.apply(f"linalg-fuse-elementwise-ops, {DEMOTE}, canonicalize").compile().verify(A)
    assert not found and found.step == DEMOTE and found.source.file == __file__


def test_verify_names_the_step_of_a_script_that_changed_the_answer():
    script = explorer.Schedule("amax").tile(8, 0).to_string()
    # Padding with zeros is wrong for the maximum of negative numbers.
    padding = (
        "%padded:3 = transform.structured.pad %op1 "
        "{padding_values = [0.0 : f32, 0.0 : f32, 0 : i64], "
        "padding_dimensions = [1], static_pad_to_multiple_of = array<i64: 48>} "
        ": (!op) -> (!op, !op, !op)\n    transform.yield"
    )
    computation = explorer.trace(lambda a: (a.exp() - 99).amax(1), A)
    program = computation.compile("mlir-jit", schedule=script.replace("transform.yield", padding))
    found = program.verify(A)
    assert not found and found.step == "transform.structured.pad"
    assert found.op.name == "aten.amax" and found.step in repr(found)


def test_verify_names_the_pass_in_opened_mlir():
    text = """
    func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
      %large = arith.constant dense<1.0e9> : tensor<4xf64>
      %wide = arith.extf %x : tensor<4xf32> to tensor<4xf64>
      %sum = arith.addf %wide, %large : tensor<4xf64>
      %back = arith.subf %sum, %large : tensor<4xf64>
      %narrow = arith.truncf %back : tensor<4xf64> to tensor<4xf32>
      return %narrow : tensor<4xf32>
    }"""
    passes = f"convert-elementwise-to-linalg, {DEMOTE}, linalg-fuse-elementwise-ops"
    found = explorer.open_mlir(text).apply(passes).compile("cpu").verify(torch.ones(4))
    assert not found and found.step == DEMOTE and 3 <= found.source.line <= 5


@pytest.mark.parametrize(
    ("function", "named"),
    [
        (lambda a: (a @ a).relu().sum(1), ["mm", "sum"]),
        (lambda a: (a.sum(0).exp()[:, None] * a[:3, None, :5]).sin(), ["mul", "sum"]),
        (lambda a: F.max_pool2d(a[None].exp().sin(), 3, 1).cos(), ["max_pool2d", "sin"]),
    ],
)
def test_a_boundary_names_the_ops_that_are_its_reason(function, named):
    boundary = (
        explorer.trace(function, A[:16, :16]).lower("cpu", optimize=False).dispatches[0].boundary
    )
    assert re.findall(r"(\S+) at test_reasons", boundary) == named
