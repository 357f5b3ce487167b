import re

import pytest
import torch
from stage_models import elementwise_kernel, image, line_of, net_program, text_at

import explorer
from explorer import ExplorerError, MlirError
from explorer.compiler import pipelines

SQUARE = elementwise_kernel("%y = arith.mulf %x, %x : f32")


@pytest.fixture(scope="module")
def program():
    return net_program()


def test_a_pipeline_gives_a_diff_and_a_program_that_verifies(program):
    linalg = program.stages["linalg"]
    fused = linalg.apply("linalg-generalize-named-ops,linalg-fuse-elementwise-ops")
    assert fused.op_counts.get("linalg.matmul") is None and linalg.op_counts["linalg.matmul"] == 4
    assert any(x.startswith("-") and "linalg.matmul" in x for x in fused.diff.split("\n"))
    assert fused.passes()["linalg-fuse-elementwise-ops"].op_change < 0
    assert "math.tanh" in text_at(fused, fused.lines(line=line_of("twins[1]")))
    assert fused.compile().verify(image()).ok


@pytest.mark.long_cases("vulkan")
def test_a_hand_edit_runs_and_verify_names_its_line(device):
    program, x = net_program(device), image()
    linalg = program.stages["linalg"]
    head, _, tail = linalg.to_string().rpartition("arith.addf %in, %in")
    wrong = linalg.edit(f"{head}arith.mulf %in, %in{tail}")
    assert len([line for line in wrong.diff.split("\n") if line.startswith(("+", "-"))]) == 2
    edited = wrong.compile()
    verification = edited.verify(x)
    assert not verification.ok and verification.source.module == "last"
    assert program.verify(x).ok
    assert edited.stages["flow"].lines(module="conv") and edited.profile(x).warm > 0


def chain(x):
    total = x.exp() + x.abs()
    return torch.tanh(total * x).cos() - 0.375


def replaced(stage, *pairs):
    text = stage.to_string()
    for old, new in pairs:
        text, count = re.subn(old, new, text)
        assert count
    return stage.edit(text)


SIN, TANH = ("math.tanh", "math.sin"), ("math.sin", "math.tanh")
ABS, SHIFT = ("math.cos", "math.absf"), ("3.750000e-01", "2.0")
COMMUTED = (r"arith.addf (%\w+), (%\w+)", r"arith.addf \2, \1")


@pytest.mark.parametrize(
    ("change", "blamed"),
    [
        (lambda x: replaced(x, SIN).apply("canonicalize, cse"), "aten.tanh"),
        (lambda x: replaced(x, COMMUTED, SIN, ABS), "aten.tanh"),
        (lambda x: replaced(replaced(x, SIN).apply("cse"), ABS), "aten.tanh"),
        (lambda x: replaced(replaced(x, SIN), TANH, ABS), "aten.cos"),
        (lambda x: replaced(replaced(x, COMMUTED).compile().stages["flow"], ABS), "aten.cos"),
        (lambda x: replaced(x, COMMUTED, SHIFT), "aten.sub.Tensor"),
    ],
    ids=["passes", "one edit", "two edits", "taken back", "two stages", "constant"],
)
def test_a_mismatch_blames_the_first_op_whose_value_changed(change, blamed):
    x = torch.linspace(-1, 1, 7)
    linalg = explorer.trace(chain, x).compile("vmvx", optimize=False).stages["linalg"]
    verification = change(linalg).compile().verify(x)
    assert verification.op.name == blamed and "whose value the edit changed" in str(verification)


def test_a_harmless_edit_is_not_blamed_for_a_wrong_kernel():
    x, kernels = torch.ones(3, 5), {"aten.cos": SQUARE}
    linalg = explorer.trace(chain, x).compile("cpu", kernels=kernels).stages["linalg"]
    assert replaced(linalg, COMMUTED).compile().verify(x).op.name == "aten.cos"


@pytest.mark.parametrize("name", ["torch", "flow", "stream", "hal", "vm"])
def test_the_compile_resumes_from_the_shown_text_of_each_stage(program, name):
    stage = program.stages[name]
    same = stage.edit("\ufeff" + stage.to_string().replace("\n", "\r\n"))
    assert not same.diff and same.ir.text.handles == stage.ir.text.handles
    resumed = same.compile()
    assert resumed.verify(image()).ok
    assert [d.modules for d in resumed.dispatches if d.matmul_flops] == [
        d.modules for d in program.dispatches if d.matmul_flops
    ]


def test_mlir_jit_stages_take_upstream_passes():
    bufferized = net_program("mlir-jit").stages["bufferized"]
    tiled = bufferized.apply("--convert-linalg-to-affine-loops --affine-loop-tile=tile-size=4")
    assert "step 4" in tiled.to_string()
    assert tiled.compile().verify(image()).ok


BY_HAND = (
    "one-shot-bufferize{bufferize-function-boundaries}",
    "convert-linalg-to-loops",
    "expand-strided-metadata,lower-affine,convert-scf-to-cf",
    "convert-to-llvm",
)


def test_each_step_of_a_lowering_by_hand_runs():
    stage, x = net_program("mlir-jit").stages["linalg"], image()
    for step in BY_HAND:
        stage = stage.apply(step)
        assert stage.lines(op="relu") and stage.compile().verify(x).ok, step
    assert "llvm.func" in stage.op_counts and "func.func" not in stage.op_counts


def test_opened_mlir_passes_from_irees_passes_to_upstreams():
    branches, x = explorer.open_mlir(SQUARE).apply(BY_HAND[:-1]), torch.randn(3, 5)
    torch.testing.assert_close(branches.compile()(x), x * x)
    with pytest.raises(ExplorerError, match="llvm-request-c-wrappers"):
        branches.apply("convert-to-llvm").compile()
    lowered = branches.apply("llvm-request-c-wrappers,convert-to-llvm")
    torch.testing.assert_close(lowered.compile()(x), x * x)


def test_machine_code_cannot_be_edited(program):
    with pytest.raises(ExplorerError, match="Choose a stage from torch to vm"):
        program.stages["asm"].edit("")


@pytest.mark.parametrize("device", ["cpu", "vulkan", "mlir-jit"])
def test_opened_mlir_runs(device):
    compiled, x = explorer.open_mlir(SQUARE).compile(device), torch.randn(3, 5)
    torch.testing.assert_close(compiled(x), x * x)
    assert compiled.compare(torch.square, x).ok and not compiled.compare(torch.abs, x).ok
    assert compiled.verify(x).ok
    last = list(compiled.stages.values())[-1]
    assert last.lines(line=7) and {x.line for x in compiled.dispatches[0].sources} >= {7}
    with pytest.raises(explorer.GuardError, match=r"No function takes \(f32\[3\]\)"):
        compiled(torch.randn(3))


def test_edited_mlir_is_verified_against_the_original():
    opened = explorer.open_mlir(SQUARE)
    assert opened.apply("canonicalize").compile().verify().ok
    assert not opened.edit(opened.to_string().replace("mulf", "addf")).compile().verify().ok


def test_a_shipped_kernel_opens_by_name():
    softmax = explorer.open_mlir("softmax.mlir").compile("cpu")
    assert softmax.compare(lambda x: x.softmax(-1), torch.randn(5, 7)).ok
    assert explorer.open_mlir("kernels/layer_norm.mlir").compile("cpu").verify().ok


def test_code_on_buffers_and_scalars_runs_in_the_jit():
    text = """func.func @scale(%a: memref<4xf32>, %by: f32) {
      affine.for %i = 0 to 4 {
        %x = affine.load %a[%i] : memref<4xf32>
        %y = arith.mulf %x, %by : f32
        affine.store %y, %a[%i] : memref<4xf32>
      }
      return
    }"""
    x = torch.arange(4.0)
    assert explorer.open_mlir(text).compile()(x, 2.0).tolist() == [0, 2, 4, 6]
    assert x.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("dtype", ["i1", "i64", "bf16"])
def test_each_type_passes_through_the_child_process(dtype):
    type = f"tensor<?x3x{dtype}>"
    op = "arith.mulf" if dtype == "bf16" else "arith.muli"
    text = (
        f"func.func @f(%a: {type}) -> {type} {{\n %r = {op} %a, %a : {type}\n return %r : {type} }}"
    )
    compiled = explorer.open_mlir(text).compile("cpu")
    (x,) = compiled.example_inputs()
    torch.testing.assert_close(compiled(x), x * x)


def test_how_a_file_was_saved_changes_nothing(tmp_path):
    path = tmp_path / "ядро é.mlir"
    path.write_bytes(b"\xef\xbb\xbf" + SQUARE.replace("\n", "\r\n").encode())
    for given in (path, str(path)):
        opened = explorer.open_mlir(given)
        assert opened.to_string() == explorer.open_mlir(SQUARE).to_string()
        assert "arith.mulf" in text_at(opened, opened.lines(file=path.name, line=7))


def test_a_parse_error_points_at_its_line(program):
    with pytest.raises(MlirError, match=r"line 7: .*undeclared SSA.*\n.*%nope") as caught:
        explorer.open_mlir(SQUARE.replace("%x, %x", "%x, %nope"))
    assert caught.value.line == 7
    lines = program.stages["linalg"].to_string().split("\n")
    with pytest.raises(MlirError) as caught:
        program.stages["linalg"].edit("\n".join([*lines[:20], "what?", *lines[20:]]))
    assert caught.value.line == 21


@pytest.mark.parametrize(
    ("given", "message"),
    [("", "no text"), ("missing.mlir", "cannot be read.*softmax.mlir"), (3, "not a int")],
)
def test_what_is_not_mlir_is_refused(given, message):
    with pytest.raises(ExplorerError, match=message):
        explorer.open_mlir(given)


@pytest.mark.parametrize(
    ("pipeline", "message"),
    [
        ("no-such", "no pass 'no-such'"),
        ("func.func(cse", "do not match"),
        ("cse{x=1}", "cse.* failed"),
    ],
)
def test_a_bad_pipeline_is_refused(pipeline, message):
    with pytest.raises(ExplorerError, match=message):
        explorer.open_mlir(SQUARE).apply(pipeline)


def test_pipelines_are_read_in_every_usual_spelling():
    steps = ["cse", "func.func(a,b)", "c{x=1 y=2}"]
    for spelled in (
        steps,
        "builtin.module(cse, func.func(a,b),c{x=1 y=2})",
        "--cse func.func(a,b) --c='x=1 y=2'",
    ):
        assert pipelines.split(spelled) == steps


def test_a_pass_that_crashes_takes_only_its_own_process():
    """Only upstream reads this `alloc`, and its pass divides by the factor."""
    text = """func.func @f() {
      %a = memref.alloc() {alignment = 64} : memref<4xf32>
      affine.for %i = 0 to 4 { %x = affine.load %a[%i] : memref<4xf32> }
      return
    }"""
    with pytest.raises(ExplorerError, match="crashed"):
        explorer.open_mlir(text).apply("affine-loop-unroll{unroll-factor=0}")


def test_code_that_crashes_takes_only_its_own_process():
    text = """func.func @f(%a: memref<4xf32>) -> f32 {
      %far = arith.constant 100000000000000 : index
      %x = memref.load %a[%far] : memref<4xf32>
      return %x : f32
    }"""
    with pytest.raises(ExplorerError, match="crashed"):
        explorer.open_mlir(text).compile()(torch.zeros(4))
