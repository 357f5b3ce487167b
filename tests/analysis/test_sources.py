"""Sources from an FX node and from an MLIR location, and ops with regions."""

import torch
from torch import nn

import explorer

LOOP = """
func.func @f(%x: tensor<4xf32>, %n: index) -> tensor<4xf32> {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %y = scf.for %i = %c0 to %n step %c1 iter_args(%t = %x) -> tensor<4xf32> {
    %u = arith.addf %t, %x : tensor<4xf32>
    scf.yield %u : tensor<4xf32>
  }
  %z = math.exp %y : tensor<4xf32> loc("made/by/other.py":12:3)
  return %z : tensor<4xf32>
}
"""


class Inner(nn.Module):
    def forward(self, x):
        return x.tanh()


class Outer(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Inner()

    def forward(self, x):
        return self.inner(x) + 1


def test_an_exported_modules_ops_have_the_lines_and_modules_of_the_original():
    x = torch.ones(2)
    exported = torch.export.export(Outer(), (x,)).module()
    found, wanted = (explorer.trace(model, x).graph.ops for model in (exported, Outer()))
    assert [(op.source.file, op.source.line, op.source.module) for op in found] == [
        (op.source.file, op.source.line, op.source.module) for op in wanted
    ]


def test_an_op_of_opened_mlir_has_the_source_that_its_location_claims():
    (op,) = (op for op in explorer.open_mlir(LOOP).ops if op.name == "math.exp")
    assert ("made/by/other.py", 12) in [(x.file, x.line) for y in op.sources for x in y.stack]


def test_a_loop_is_an_op_whose_region_is_a_graph():
    (loop,) = (op for op in explorer.open_mlir(LOOP).ir.graph.ops if op.name == "scf.for")
    (body,) = loop.regions
    (add,) = body.ops
    assert add.name == "arith.addf" and body.outputs == add.results
    assert set(add.operands) <= set(body.inputs)


def test_the_widget_and_a_stage_give_a_parameter_the_same_ops():
    w = torch.ones(3, 3)
    program = explorer.trace(lambda x: x @ w.exp(), torch.ones(2, 3)).compile(
        disable="fold-constants"
    )
    view = explorer.explore(program)
    view.select(parameter="w")
    assert [op.name for op in view.selection.ops] == ["aten.exp"]
    for stage in map(program.stages.get, ("aten", "torch", "linalg")):
        marked = {op.line for op in stage.ops if op.handles} & set(stage.lines(parameter="w"))
        assert marked == {op.line for op in stage.ops} & set(stage.lines(op=view.selection.ops[0]))
    view.close()
