"""A schedule changes the loops and never the result, or it is an error at one of its steps."""

import re

import pytest
import torch
from oracle import assert_close
from torch import nn

import explorer
from explorer import Schedule, ScheduleError

MM = Schedule(op="aten.mm")
FAST = MM.tile(16, 16, 8).tile(4, 8, 1).vectorize()
OPENED = """
func.func @product(%a: tensor<16x8xf32>, %b: tensor<8x12xf32>, %c: tensor<16x12xf32>) -> tensor<16x12xf32> {
  %r = linalg.matmul ins(%a, %b : tensor<16x8xf32>, tensor<8x12xf32>) outs(%c : tensor<16x12xf32>) -> tensor<16x12xf32>
  return %r : tensor<16x12xf32>
}"""  # noqa: E501
SEQUENCE = """\
  transform.named_sequence @__transform_main(%root: !transform.any_op {transform.readonly}) {
    %m = transform.structured.match ops{["linalg.matmul"]} in %root : (!transform.any_op) -> !transform.any_op
    %t, %l:2 = transform.structured.tile_using_for %m tile_sizes [4, 6, 0] : (!transform.any_op) -> (!transform.any_op, !transform.any_op, !transform.any_op)
    transform.yield
  }
"""  # noqa: E501
SCRIPT = f"module attributes {{transform.with_named_sequence}} {{\n{SEQUENCE}}}"


@pytest.fixture(scope="module")
def product():
    inputs = torch.randn(37, 29), torch.randn(29, 45)
    return explorer.trace(lambda a, b: (a @ b).relu(), *inputs), inputs


def steps(program):
    return [each.name for each in program.stages["scheduled"].passes()]


def test_each_step_is_a_pass_and_ragged_tiles_are_right(product):
    computation, (a, b) = product
    schedule = MM.fuse(16, 32).parallelize(8).interchange(0, 2, 1).tile(0, 8).pack(1)
    schedule = schedule.tile(4, 1, 16).vectorize().unroll(2)
    program = computation.compile("mlir-jit", schedule=schedule)
    assert_close(program(a, b), (a @ b).relu())
    assert steps(program) == [str(step) for step in schedule.steps]
    assert "+" in program.stages["scheduled"].passes()["pack(1)"].diff
    (nest,) = program.dispatches
    assert nest.matmul_flops == 2 * 37 * 29 * 45
    assert "omp.parallel" in program.stages["llvm"].op_counts
    assert all(program.stages[x].lines(op="aten.mm") for x in ("scheduled", "llvm-ir", "asm"))


@pytest.mark.parametrize(("name", "value"), [("amax", -3.0), ("amin", torch.inf)])
def test_the_padding_of_a_vector_is_no_extremum(name, value):
    function, x = lambda x: getattr(x, name)(1), torch.full((5, 7), value)
    schedule = Schedule(name).tile(2, 4).vectorize()
    assert_close(explorer.trace(function, x).compile("mlir-jit", schedule=schedule)(x), function(x))


def test_a_convolution_takes_its_bias_and_relu_into_its_tiles():
    model, x = nn.Sequential(nn.Conv2d(5, 8, 3, padding=1), nn.ReLU()), torch.randn(2, 5, 9, 16)
    schedule = Schedule(op="conv2d").fuse(1, 4, 1, 16).tile(0, 0, 0, 0, 1, 1).vectorize()
    program = explorer.trace(model, x).compile("mlir-jit", schedule=schedule)
    assert_close(program(x), model(x))
    assert [op.name for op in program.dispatches[-1].ops] == ["aten.convolution", "aten.relu"]


@pytest.mark.parametrize("device", ["mlir-jit", "cpu"])
def test_the_printed_script_does_what_the_schedule_does(product, device, tmp_path):
    inputs = torch.randn(2, 32, 32)  # a printed script cannot know of a remainder to peel
    computation = explorer.trace(torch.mm, *inputs)
    assert product[0].compile(device, schedule=FAST.to_string()).verify(*product[1])
    (tmp_path / "s.mlir").write_text(FAST.to_string().replace("\n", "\r\n"), "utf-16", newline="")
    given = (FAST, FAST.to_string(), tmp_path / "s.mlir")
    programs = [computation.compile(device, schedule=each) for each in given]
    assert len({program.stages["scheduled"].to_string() for program in programs}) == 1
    assert programs[-1].verify(*inputs)


def test_only_the_remainder_of_a_ragged_loop_is_masked(product):
    program = product[0].compile("mlir-jit", schedule=FAST)
    code = program.stages["scheduled"].to_string()
    assert re.search(r"^ *%\w+ = vector.outerproduct", code, re.M) and "vector.mask" in code
    assert program.verify(*product[1])
    assert sum(x.flops for x in program.dispatches) == (2 * 29 + 1) * 37 * 45


def test_iree_obeys_the_tiles(product):
    computation, inputs = product
    on_cpu = computation.compile("cpu", schedule=MM.parallelize(8, 16).tile(4, 8, 1).vectorize())
    on_gpu = computation.compile("vulkan", schedule=MM.tile(8, 16).tile(2, 2))
    assert on_cpu.dispatches[0].workgroups[0] == 5 * 3
    assert on_gpu.dispatches[0].workgroup_size == (8, 4, 1)
    assert on_cpu.verify(*inputs) and on_gpu.verify(*inputs)


def test_only_the_picked_op_leaves_our_own_kernel():
    model, x = nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 256)), torch.randn(256, 256)
    schedule = Schedule(module="1").tile(8, 32, 1).vectorize()
    lowered = explorer.trace(model, x).lower("avx512", schedule=schedule)
    assert [x.modules for x in lowered.dispatches if x.kernel.startswith("packed")] == [("0",)]


def test_a_list_schedules_ops_in_several_segments():
    def model(a, b):
        first = a @ b
        return first.add(torch.rand(8, 8)).sort().values.cumsum(0).unique().sum() * (b @ a)

    a, b = torch.randn(2, 8, 8)
    first = model.__code__.co_firstlineno + 1
    schedules = [Schedule(line=first).tile(4), Schedule("mm", line=first + 1).tile(2, 2)]
    with pytest.warns(explorer.FallbackWarning):
        program = explorer.trace(model, a, b).compile("mlir-jit", schedule=schedules)
    assert len(program.plan.compiled) > 1 and sorted(steps(program)) == ["tile(2, 2)", "tile(4)"]
    assert program.verify(a, b)


@pytest.mark.parametrize(
    ("device", "schedule", "step", "words"),
    [
        ("mlir-jit", lambda: Schedule("aten.mn").tile(2), "", "closest names.*aten.mm"),
        ("mlir-jit", lambda: Schedule(module="fc").tile(2), "", "picks nothing"),
        ("mlir-jit", lambda: Schedule("linalg.dot").tile(2), "tile(2)", "picks no op"),
        ("mlir-jit", lambda: MM.tile(2).tile(1, 1, 1, 1), "tile(1, 1, 1, 1)", "37, 45, 29"),
        ("mlir-jit", lambda: MM.parallelize(0, 0, 4), "parallelize(0, 0, 4)", "race"),
        ("mlir-jit", lambda: MM.vectorize(), "vectorize()", "Tile it first"),
        ("mlir-jit", lambda: MM.pack(2), "pack(2)", "0 to 1"),
        ("mlir-jit", lambda: MM.unroll(2), "unroll(2)", "tile"),
        ("mlir-jit", lambda: MM.tile(2.5), "tile", "whole numbers"),
        ("mlir-jit", lambda: Schedule("relu").fuse(2), "fuse", "No elementwise op"),
        ("cpu", lambda: MM.tile(8, 8).pack(1), "pack(1)", "IREE cannot be told to pack"),
        ("vulkan", lambda: MM.tile(8, 8, 8), "tile(8, 8, 8)", "whole of a reduction"),
        ("vmvx", lambda: MM.tile(8), "tile(8)", "no schedule for vmvx"),
    ],
)
def test_a_step_that_cannot_apply_is_named(product, device, schedule, step, words):
    with pytest.raises(ScheduleError, match=words) as raised:
        product[0].compile(device, schedule=schedule())
    assert raised.value.step == step


@pytest.mark.parametrize(
    ("script", "line", "words"),
    [
        (SCRIPT.replace("linalg.matmul", "linalg.matvec"), 3, "matches nothing"),
        (SCRIPT.replace("tile_using_for", "tile_with_for"), 4, "cannot be read"),
        (MM.parallelize(0, 0, 4).to_string(), 6, "same tile"),
    ],
)
def test_a_scripts_error_has_its_line(product, script, line, words):
    with pytest.raises(ScheduleError, match=words) as raised:
        product[0].compile("mlir-jit", schedule=script)
    assert raised.value.line == line


def test_a_name_stays_text_in_a_script():
    name = 'a"}, \\ é'
    model, x = nn.Sequential(), torch.randn(4, 4)
    model.add_module(name, nn.Linear(4, 4))
    script = Schedule(module=name).tile(2, 2).to_string()
    assert explorer.trace(model, x).compile("mlir-jit", schedule=script).verify(x)


def test_it_is_cached_and_saved_with_its_schedule_and_flags(product, tmp_path):
    computation, inputs = product
    options = {"schedule": FAST, "flags": ["--iree-opt-level=O1"]}
    computation.compile("cpu", **options).save(tmp_path)
    assert computation.compile("cpu", **options).plan.compiled[0].binary.seconds == 0
    for loaded in (explorer.load(tmp_path), explorer.load(tmp_path, "mlir-jit", recompile=True)):
        assert loaded.schedules == [FAST] and steps(loaded)[0] == "tile(16, 16, 8)"
        assert loaded.verify(*inputs)
    assert explorer.load(tmp_path).flags == options["flags"]


@pytest.mark.parametrize("device", ["mlir-jit", "cpu"])
def test_opened_mlir_takes_a_script_and_counts_every_turn(device, tmp_path):
    program = explorer.open_mlir(OPENED).compile(device, schedule=SCRIPT)
    assert program.compare(lambda a, b, c: a @ b + c) and program.verify()
    assert sum(x.flops for x in program.dispatches) == 2 * 16 * 8 * 12
    program.save(tmp_path)
    assert steps(explorer.load(tmp_path)) == steps(program) != []


@pytest.mark.parametrize("device", ["mlir-jit", "cpu"])
def test_a_script_that_is_left_in_the_module_is_dropped(device):
    tiled = explorer.open_mlir(SCRIPT.replace("{\n", "{" + OPENED + "\n", 1))
    program = tiled.apply("transform-interpreter").compile(device)
    assert program.compare(lambda a, b, c: a @ b + c)
    assert sum(x.flops for x in program.dispatches) == 2 * 16 * 8 * 12


def test_a_dynamic_loop_is_tiled_and_counted():
    computation = explorer.trace(
        lambda x: x @ torch.ones(9, 5), explorer.dynamic(torch.ones(4, 9), 0)
    )
    program, x = computation.compile("mlir-jit", schedule=FAST), torch.randn(7, 9)
    assert program.verify(x) and sum(row.flops for row in program.profile(x).rows) == 2 * 7 * 9 * 5


def test_the_jit_times_each_nest_of_loops():
    a = torch.randn(128, 128)
    profile = explorer.trace(lambda a: (a @ a).relu(), a).compile("mlir-jit").profile(a)
    slowest = max(profile.rows, key=lambda row: row.seconds)
    assert slowest.main_op.name == "aten.mm" and slowest.flops == 2 * 128**3
    assert "aten.relu" in [op.name for row in profile.rows for op in row.ops]


def test_the_picture_has_the_nest_and_each_working_set(product):
    svg = product[0].lower("mlir-jit", schedule=FAST).draw_schedule().to_svg()
    assert "for k1 in range(0, 29, 8):" in svg and "all 4×8×1 iterations at once" in svg
    assert f"{4 * (4 + 8 + 4 * 8)} B" in svg


def test_a_sweep_times_only_what_is_right(product):
    computation, inputs = product
    sweep = explorer.sweep(
        computation, lambda n: MM.tile(n, 8, 1).vectorize(), {"n": [2, -1, 4]}, *inputs
    )
    assert [x.verdict == "verified" for x in sweep] == [x.seconds is not None for x in sweep]
    assert [x.seconds is not None for x in sweep] == [True, False, True]
    assert sweep.best == min(sweep[::2], key=lambda x: x.seconds).schedule
    assert "n=4" in sweep.plot().to_svg() and "3 of 3 variants" in repr(sweep)


def test_a_cancelled_sweep_keeps_what_it_has(product):
    computation, inputs = product
    sweep = explorer.sweep(computation, lambda n: MM.tile(n), {"n": range(1, 30)}, *inputs)
    sweep.on_progress = sweep.cancel
    assert 0 < len(sweep) < 29 and "cancelled" in repr(sweep) and sweep.best


def script_of(*steps):
    return "\n".join(
        [
            "!op = !transform.any_op module attributes {transform.with_named_sequence} {",
            "transform.named_sequence @__transform_main(%root: !op {transform.readonly}) {",
            '%m = transform.structured.match ops{["linalg.matmul"]} in %root : (!op) -> !op',
            *steps,
            "transform.yield } }",
        ]
    )


@pytest.mark.parametrize("order", ["", "interchange [2, 0, 1]"], ids=["innermost", "outermost"])
def test_a_script_may_not_fuse_along_a_reduction(product, order):
    fuse = f"%r:4 = transform.structured.fuse %m [8, 8, 16] {order} : (!op) -> (!op, !op, !op, !op)"
    with pytest.raises(ScheduleError, match="start its accumulator again") as raised:
        product[0].compile("mlir-jit", schedule=script_of(fuse))
    assert "fuse" in raised.value.step and raised.value.line == 4


def test_a_script_may_fuse_and_then_tile_the_reduction(product):
    fuse = "%r:3 = transform.structured.fuse %m [8, 8, 0] : (!op) -> (!op, !op, !op)"
    tile = "%t:2 = transform.structured.tile_using_for %r#0 tile_sizes [0, 0, 16] "
    tile += ": (!op) -> (!op, !op)"
    computation, inputs = product
    assert computation.compile("mlir-jit", schedule=script_of(fuse, tile)).verify(*inputs)
