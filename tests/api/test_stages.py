import html
import re
import shlex
import struct
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from stage_models import Net, image, line_of, net_program, text_at

import explorer
from explorer import ExplorerError
from explorer.compiler import listing
from explorer.compiler.iree import driver
from explorer.graph import Tier

IREE = ["aten", "torch", "linalg", "flow", "stream", "hal", "vm"]
STAGES = {
    "cpu": [*IREE, "llvm", "asm"],
    "vulkan": [*IREE, "spirv"],
    "mlir-jit": ["aten", "torch", "linalg", "bufferized", "loops", "llvm", "llvm-ir", "asm"],
}


@pytest.fixture(scope="module", params=list(STAGES))
def program(request):
    return net_program(request.param)


@pytest.fixture(scope="module")
def on_cpu():
    return net_program()


def test_stages_come_in_order_and_each_has_text_ops_a_graph_and_a_purpose(program):
    assert list(program.stages) == STAGES[program.device.name]
    for stage in program.stages.values():
        text = stage.to_string()
        assert " loc(" not in text and "!dbg" not in text
        assert sum(stage.op_counts.values()) == len(stage.ops) > 10
        assert all(1 <= op.line <= op.end_line <= text.count("\n") + 1 for op in stage.ops)
        assert len(stage.graph.ops) > 5 and stage.graph.outputs[0] in stage.graph.producers()
        assert all(op.line for op in stage.graph.ops if op.name != "flow.tensor.reshape")
        assert html.escape(stage.purpose) in stage._repr_html_()


@pytest.mark.parametrize("device", ["cpu", "vulkan"])
def test_machine_code_is_that_of_the_binary_that_runs(device):
    program = net_program(device)
    (segment,) = program.plan.compiled
    compilation = segment.binary.compilation
    phase = "start" if device == "cpu" else "executable-targets"  # after our edits to SPIR-V
    vmfb, files = driver.run(
        compilation.job_after(phase), driver.machine_code_flag(compilation.job)
    )
    suffix = list(program.stages.values())[-1].ir.spec.suffix
    expected = "\n".join(text.decode() for name, text in files.items() if name.endswith(suffix))
    if device == "cpu":  # whose host code is edited after that, so only the kernels are the same
        start = vmfb.index(b"\x7fELF")
        headers, size, count = struct.unpack_from("<Q10xHH", vmfb, start + 40)
        assert vmfb[start : start + headers + size * count] in segment.binary.code and expected
    else:
        assert vmfb == segment.binary.code and expected
    assert sorted(compilation.machine_code(suffix).split("\n")) == sorted(expected.split("\n"))


def test_an_op_is_on_the_line_that_it_names(program):
    for stage in list(program.stages.values())[1:]:
        lines = stage.to_string().split("\n")
        named = [op for op in stage.ops if op.name != "function"]
        assert all(op.name.rpartition(".")[2] in lines[op.line - 1] for op in named)


def test_every_stage_links_a_python_line_both_ways(program):
    line = line_of("relu")
    for name, lines in program.stages.lines(line=line, file="stage_models.py").items():
        assert lines, name
        for number in lines:
            assert line in {source.line for source in program.stages[name].sources_at(number)}


def test_a_line_links_to_exactly_its_own_ops(on_cpu):
    linalg = on_cpu.stages["linalg"]
    ops = [op for op in linalg.ops if op.line in linalg.lines(line=line_of("twins[1]"))]
    assert [op.name for op in ops if op.name != "tensor.empty"] == [
        *("linalg.fill", "linalg.transpose", "linalg.matmul"),
        *("linalg.generic", "arith.addf", "linalg.yield"),
        *("linalg.generic", "math.tanh", "linalg.yield"),
    ]
    (matmul,) = [op for op in ops if op.name == "linalg.matmul"]
    (source,) = matmul.sources
    assert (Path(source.file).name, source.line) == ("stage_models.py", line_of("twins[1]"))
    assert source.module == "twins.1"


def test_a_module_a_parameter_and_an_op_select_lines(on_cpu):
    linalg = on_cpu.stages["linalg"]
    assert "linalg.conv_2d" in text_at(linalg, linalg.lines(module="conv"))
    assert "matmul" not in text_at(linalg, linalg.lines(module="conv"))
    assert text_at(linalg, linalg.lines(module="twins")).count("linalg.matmul") == 2
    weight = text_at(linalg, linalg.lines(parameter="last.weight"))
    assert "%last.weight" in weight and weight.count("linalg.matmul") == 1
    assert text_at(linalg, linalg.lines(op="aten.tanh")).count("math.tanh") == 2
    both = linalg.lines(op="tanh", line=line_of("twins[0]"))
    assert text_at(linalg, both).count("math.tanh") == 1
    with pytest.raises(ExplorerError, match=r"No module is named 'cnov'.*'conv'"):
        linalg.lines(module="cnov")
    with pytest.raises(ExplorerError, match="no stage 'spirv'"):
        on_cpu.stages["spirv"]


def test_an_excerpt_has_the_lines_and_the_aliases_that_they_use(on_cpu):
    linalg = on_cpu.stages["linalg"]
    excerpt, lines = linalg.excerpt(op="relu"), linalg.lines(op="relu")
    alias, first, *rest = str(excerpt).split("\n")
    name = re.search(r"(#\w+) = affine_map<", alias)[1]
    assert first.startswith(f"stage_models.py:{line_of('relu')} {lines[0]}  %") and name in first
    assert len(rest) == len(lines) - 1 and "affine_map&lt;" in excerpt._repr_html_()
    assert str(linalg.excerpt(line=1)) == "(no lines)"


def test_a_parameter_links_to_where_each_stage_takes_it_in(on_cpu):
    for name in ("flow", "stream"):
        stage = on_cpu.stages[name]
        taking = [op for op in stage.ops if op.name.endswith(".import") and op.parameters]
        assert [op.parameters for op in taking].count(("last.bias",)) == 1
        assert any({"conv.weight", "norm.running_var"} < {*op.parameters} for op in taking)


def test_machine_code_links_by_instruction(on_cpu):
    llvm = on_cpu.stages["llvm"]
    relu = [op for op in llvm.ops if {x.line for x in op.sources} == {line_of("relu")}]
    names = {op.name for op in relu}
    assert {"fcmp", "select"} <= names and not names & {"fmul", "fadd", "fsub"}
    asm = on_cpu.stages["asm"]
    assert set(asm.kernels) == {dispatch.kernel for dispatch in on_cpu.dispatches}
    assert any([x.module for x in op.sources] == ["first"] for op in asm.ops)


def test_code_that_two_launches_share_links_to_both():
    program = net_program("vulkan")
    one, two = (next(d for d in program.dispatches if f"twins.{n}" in d.modules) for n in "01")
    assert one.kernel == two.kernel and one.name != two.name
    assert "twins.1" not in one.modules and "twins.0" not in two.modules
    flow = program.stages["flow"]
    (matmul,) = [op for op in flow.ops if (op.kernel, op.name) == (one.kernel, "linalg.matmul")]
    assert [(x.line, x.module) for x in matmul.sources] == [
        (line_of(f"twins[{n}]"), f"twins.{n}") for n in "01"
    ]


def test_locations_are_python_lines_and_leave_the_text_valid(on_cpu):
    stage = on_cpu.stages["flow"]
    located = stage.to_string(locations=True)
    assert f'loc("stage_models.py":{line_of("relu")}:0)' in located
    assert located.count("\n") == stage.to_string().count("\n")
    listing.IREE.parse(located)


def test_big_constants_are_elided_unless_asked_for(on_cpu):
    hal = on_cpu.stages["hal"]
    assert listing.ELIDED in hal.to_string() and "0x7F454C46" not in hal.to_string()
    assert "0x7F454C46" in hal.to_string(elide=False)


def test_a_rename_reaches_the_stages_and_markup_stays_text():
    computation = explorer.trace(Net().eval(), image())
    program = computation.compile("cpu")
    assert "%x:" in program.stages["torch"].to_string()
    computation.set_parameter_name("x", "<b>in</b>")
    assert "%_b_in__b_" in program.stages["linalg"].to_string()
    assert "<b>in" not in program.stages["aten"]._repr_html_()
    assert program.stages["flow"].lines(parameter="<b>in</b>")


def test_the_command_makes_the_stage(on_cpu, tmp_path):
    (tmp_path / "graph.mlir").write_text(on_cpu.stages["torch"].to_string())
    tool, *arguments = shlex.split(on_cpu.stages["flow"].command)
    command = [Path(sys.executable).with_name(tool), *arguments]
    printed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    kernels = set(re.findall(r"flow.executable.export public @(\S+)", printed.stdout))
    assert kernels == set(on_cpu.stages["flow"].kernels)


def test_stages_span_segments_and_mark_the_host():
    @explorer.python_op
    def halve(x):
        return x / 2

    def model(x):
        return halve(x.exp()).neg()

    x = torch.randn(8)
    program = explorer.trace(model, x).compile("cpu")
    flow = program.stages["flow"]
    assert flow.to_string().count("// -----") == 1 and "on the host" in flow.to_string()
    first, middle, last = flow.graph.ops
    assert middle.tier is Tier.HOST and middle.operands == first.results
    assert last.operands == middle.results
    assert len({dispatch.kernel for dispatch in program.dispatches}) == 2
    assert [row.dispatch is None for row in program.profile(x).rows] == [False, False, True]
    edited = flow.edit(flow.to_string().replace("arith.negf", "math.sqrt")).compile()
    torch.testing.assert_close(edited(x), (x.exp() / 2).sqrt())


def test_a_program_with_nothing_to_compile_has_empty_stages():
    x = torch.randn(3)
    program = explorer.trace(lambda x: x, x).compile("cpu")
    assert all(not stage.ops and not stage.graph.ops for stage in program.stages.values())
    assert not program.dispatches and not program.stages["asm"].passes()
    assert program.verify(x).ok and not program.profile(x).rows


def test_stages_and_the_program_are_drawn(on_cpu):
    assert "linalg.matmul" in on_cpu.stages["linalg"].draw(depth=9, fold=False).to_svg()
    assert "dispatch_2" in on_cpu.stages["asm"].draw(depth=9, fold=False).to_svg()
    assert on_cpu.draw(overlay="fusion").to_svg() != on_cpu.stages["aten"].draw().to_svg()
