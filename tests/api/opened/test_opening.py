"""Bytecode, test files, unknown dialects, locations and errors."""

import json
from pathlib import Path

import pytest
import torch
from stage_models import net_program

import explorer
from explorer import ExplorerError, MlirError
from explorer.compiler import parsing, process

FILES = Path(__file__).with_name("mlir")
LOCATED = """#line = loc("{file}":2:4)
func.func @main(%x: tensor<4xf32> loc("x")) -> tensor<4xf32> {{
  %a = math.exp %x : tensor<4xf32> loc("jit(f)/block_0/dense/exp"(#line))
  %b = math.sin %a : tensor<4xf32> loc(fused["one.py":1:1, "é (two).py":2:1]) // loc(
  %c = math.cos %b : tensor<4xf32> loc(callsite("inner"(#line) at "outer"("{file}":3:1)))
  %d = math.tan %c : tensor<4xf32> loc(unknown)
  return %d : tensor<4xf32>
}}
"""


def sources_of(stage, name):
    return next(op.sources for op in stage.ops if op.name == name)


def test_bytecode_is_told_by_its_content(tmp_path):
    text = (FILES / "tiled_matmul.mlir").read_text()
    data = process.output_of([process.tool("iree-opt"), "--emit-bytecode"], text)
    (tmp_path / "named as text.mlir").write_bytes(data)
    (tmp_path / "named as bytecode.mlirbc").write_text(text)
    for given in (data, *tmp_path.iterdir()):
        stage = explorer.open_mlir(given)
        assert stage.to_string() == explorer.open_mlir(text).to_string()
        assert "linalg.matmul" in sources_of(stage, "linalg.matmul")[-1].code
    with pytest.raises(MlirError, match="bytecode that cannot be read"):
        explorer.open_mlir(data[: len(data) // 2])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_part_that_fails_does_not_stop_the_others(tmp_path, encoding):
    path = tmp_path / "тест é.mlir"
    path.write_text((FILES / "split.mlir").read_text(), encoding, newline="\r\n")
    stage = explorer.open_mlir(path)
    assert [error.line for error in stage.errors] == [15] and "line 15" in repr(stage)
    assert stage.functions == ["f", "f_2"] and sources_of(stage, "math.tanh")[0].line == 22
    with pytest.raises(ExplorerError, match="Which function is meant: @f, @f_2"):
        stage.compile()
    x = torch.randn(4)
    torch.testing.assert_close(stage.apply("cse").compile("mlir-jit", function="f_2")(x), x.tanh())


def test_an_unknown_dialect_goes_through_the_passes_of_both_mlirs():
    stage = explorer.open_mlir(FILES / "own_dialect.mlir")
    for passes in ("canonicalize", "finalizing-bufferize"):  # which only upstream has
        assert stage.apply(passes).op_counts["course.mix"] == 1
    assert "arith.constant" not in stage.apply("canonicalize").op_counts
    with pytest.raises(ExplorerError, match="dialect that no compiler here knows"):
        stage.compile("cpu")


@pytest.mark.parametrize(
    ("body", "line", "message"),
    [
        ("course.blur %x : f32", 3, "course dialect.*--mlir-print-op-generic"),
        ("%y = std.addf %x, %x : f32", 3, "--mlir-print-op-generic"),
        ("%y = addf %x, %x : f32", 3, "version problem"),
        ('"arith.addf"(%x) : (f32) -> f32 loc("net.py":70:1)', 3, "expected 2 operands"),
        ("scf.execute_region {\n" * 2000, 102, "nested past the limit of 100"),
    ],
    ids=["custom syntax", "gone dialect", "old syntax", "located", "deep"],
)
def test_an_error_has_its_line_and_a_remedy(body, line, message):
    with pytest.raises(MlirError, match=f"(?s)line {line}: .*{message}") as caught:
        explorer.open_mlir(f"\nfunc.func @f(%x: f32) {{\n{body}\nreturn\n}}")
    assert caught.value.line == line


def test_nesting_up_to_the_limit_opens_and_is_drawn():
    depth = parsing.MAX_BRACES - 2
    loops = "".join(f"affine.for %i{n} = 0 to 2 {{\n" for n in range(depth))
    body = "affine.store %x, %m[%i0] : memref<2xf32>\n" + "}\n" * depth
    stage = explorer.open_mlir(
        f"func.func @f(%m: memref<2xf32>, %x: f32) {{\n{loops}{body}return\n}}"
    )
    assert stage.draw().clusters[0].label == "affine.for i0 = 0 to 2"


def test_a_file_of_another_kind_is_named(tmp_path):
    torch.save({}, path := tmp_path / "model.mlir")
    with pytest.raises(ExplorerError, match=r"is a checkpoint from torch.save, not MLIR"):
        explorer.open_mlir(path)


def test_named_fused_and_call_site_locations_link(tmp_path):
    (tmp_path / "net.py").write_text("def inner(x):\n    return exp(x)\ninner(1)\n")
    (path := tmp_path / "net.mlir").write_text(LOCATED.format(file="net.py"))
    stage = explorer.open_mlir(path)
    named, own = sources_of(stage, "math.exp")
    assert (named.code, named.module, own.place) == ("return exp(x)", "block_0.dense", "net.mlir:3")
    assert [x.place for x in sources_of(stage, "math.sin")] == [
        "one.py:1",
        "é (two).py:2",
        "net.mlir:4",
    ]
    assert [(x.function, x.line) for x in sources_of(stage, "math.cos")[0].stack] == [
        ("outer", 3),
        ("inner", 2),
    ]
    assert [x.place for x in sources_of(stage, "math.tan")] == ["net.mlir:6"]
    assert stage.lines(file="net.mlir", line=3) == stage.lines(module="block_0")


@pytest.mark.parametrize("name", ["secrets.py", "secrets.txt"])
def test_no_file_goes_along_because_a_location_names_it(tmp_path, name):
    (file := tmp_path / name).write_text("def inner(x):\n    return 'hunter2'\n\nKEY = 'hunter2'\n")
    view = explorer.explore(LOCATED.format(file=file))
    assert "hunter2" not in json.dumps(view._overview)
    view.device = "mlir-jit"
    view.save_html(tmp_path / "handout.html")
    view.program.save(tmp_path / "saved")
    view.close()
    for path in (tmp_path / "handout.html", *(tmp_path / "saved").iterdir()):
        assert b"hunter2" not in path.read_bytes(), path


@pytest.mark.parametrize("device", ["cpu", "vulkan", "mlir-jit"])
@pytest.mark.long_cases(but="cpu")
def test_each_stage_opens_again_and_is_drawn(device):
    for name, stage in net_program(device).stages.items():
        if stage.language == "mlir":
            opened = explorer.open_mlir(stage.to_string())
            assert not opened.errors and all(op.sources for op in opened.ops), name
            assert len(opened.draw().nodes) > 1, name
