"""A target or a graph pass is one new file and one line in a list."""

import sys

import pytest
import torch
from oracle import assert_close

import explorer
from explorer.lowering.passes import pipeline
from explorer.recording import host
from explorer.target import registry

TARGET = """
import torch

from explorer.target.model import Registers, Target, local_flags

TARGET = Target(
    "armv8",
    "A 64-bit Arm processor",
    flags=(
        *local_flags("llvm-cpu"),
        "--iree-llvmcpu-target-triple=aarch64-linux-gnu",
        "--iree-llvmcpu-target-cpu=generic",
    ),
    code_stages=("llvm", "asm"),
    dtypes=frozenset({torch.bool, torch.int32, torch.int64, torch.float32}),
    registers=Registers(32, 4),
)
"""
PASSES = """
from dataclasses import replace

import torch

from explorer.lowering.passes.pipeline import GraphPass

combine = COMBINE


def is_scaling(op):
    is_product = op and op.target is torch.ops.aten.mul.Tensor and op.is_rewritable
    return is_product and type(op.args[1]) is float


def merge_scalings(graph, target):
    producers = graph.producers()
    for second in filter(is_scaling, graph.ops):
        if is_scaling(first := producers.get(second.args[0])):
            merged = replace(
                second,
                args=(first.args[0], combine(first.args[1], second.args[1])),
                handles=first.handles + second.handles,
                sources=first.sources + second.sources,
            )
            ops = (merged if op is second else op for op in graph.ops if op is not first)
            return replace(graph, ops=tuple(ops))
    return graph


def hoist_exponentials(graph, target):
    found = (op for op in graph.ops if op.name == "aten.exp" and op.args[0] in graph.constants)
    at_load = frozenset(op.results[0] for op in found)
    return replace(graph, at_load=at_load) if at_load else graph


PASSES = [GraphPass("merge-scalings", merge_scalings), GraphPass("hoist", hoist_exponentials)]
"""


@pytest.fixture
def add(monkeypatch, tmp_path):
    def add(owner, source):
        (tmp_path / "added.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setattr(owner, "MODULES", [*owner.MODULES, "added"])

    yield add
    sys.modules.pop("added", None)


def scaled(x):
    y = x.tanh() * 2.0
    return (y * 3.0).relu()


def test_a_new_target_is_listed_lowered_for_and_not_loaded_here(add):
    add(registry, TARGET)
    assert "armv8" in [target.name for target in explorer.targets()]
    lowered = explorer.trace(torch.mm, torch.ones(256, 256), torch.ones(256, 256)).lower("ARMv8")
    assert "fmla" in lowered.stages["asm"].to_string()
    assert "vector<4xf32>" in lowered.stages["torch"].to_string()  # our kernel, for its registers
    with pytest.raises(explorer.DeviceError, match="another kind of processor"):
        lowered.load("cpu")
    with pytest.warns(explorer.FallbackWarning, match="not on armv8: the device has no f64"):
        explorer.trace(torch.neg, torch.ones(2).double()).lower("armv8")


def test_a_new_pass_has_a_diff_keeps_both_lines_and_can_be_switched_off(add, tmp_path):
    add(pipeline, PASSES.replace("COMBINE", "float.__mul__"))
    x = torch.rand(5)
    computation = explorer.trace(scaled, x)
    program = computation.compile("cpu")
    assert_close(program(x), scaled(x))
    stage, first = program.stages["torch"], scaled.__code__.co_firstlineno + 1
    merging = stage.passes()["merge-scalings"]
    assert "6.0" in merging.diff and merging.ops_after < merging.ops_before
    (product,) = (op for op in stage.ops if op.name.startswith("torch.aten.mul"))
    assert [source.line for source in product.sources] == [first, first + 1]
    assert product.line in stage.lines(line=first) and program.verify(x).ok
    assert computation.to_string().count("aten.mul") == 2
    plain = computation.compile("cpu", optimize=False).stages["torch"]
    assert plain.to_string().count("aten.mul") == 2
    program.save(tmp_path / "saved")
    loaded = explorer.load(tmp_path / "saved")
    assert_close(loaded(x), scaled(x))
    assert loaded.stages["torch"].lines(line=first) == stage.lines(line=first)


def test_verify_blames_a_wrong_fusion_without_undoing_it(add):
    add(pipeline, PASSES.replace("COMBINE", "float.__add__"))
    x = torch.rand(5)
    verification = explorer.trace(scaled, x).compile("cpu").verify(x)
    assert not verification.ok and verification.op.name == "aten.mul.Tensor"


def test_what_a_pass_hoists_runs_once_as_the_program_is_loaded(add, monkeypatch, tmp_path):
    add(pipeline, PASSES.replace("COMBINE", "float.__mul__"))
    ran, run = [], host.run
    monkeypatch.setattr(host, "run", lambda op, *rest: ran.append(op.name) or run(op, *rest))
    w, x = torch.randn(3, 3), torch.randn(2, 3)
    program = explorer.trace(lambda x: x @ w.exp(), x).compile("cpu", disable="fold-constants")
    for each in (x, -x):
        assert_close(program(each), each @ w.exp())
    assert ran == ["aten.exp"] and "aten.exp " not in program.plan.compiled[0].binary.mlir
    program.save(tmp_path / "saved")
    assert_close(explorer.load(tmp_path / "saved")(x), x @ w.exp())


@pytest.mark.parametrize(
    ("rewrite", "problem"),
    [
        ("ops=graph.ops[::-1]", "not defined before it"),
        ("ops=graph.ops[:-1]", "an output is not defined"),
        ("ops=tuple(replace(op, handles=()) for op in graph.ops)", "needs handles"),
        ("at_load=frozenset(graph.outputs)", "can change from call to call"),
    ],
)
def test_the_verifier_names_the_pass_that_breaks_the_graph(add, rewrite, problem):
    broken = f'PASSES = [GraphPass("broken", lambda graph, _: replace(graph, {rewrite}))]'
    add(pipeline, PASSES.replace("COMBINE", "None") + broken)
    with pytest.raises(explorer.CompileError, match=f"after the pass broken: .*{problem}"):
        explorer.trace(scaled, torch.ones(2)).lower()
