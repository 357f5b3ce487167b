"""Loops, conditionals, blocks, buffers and calls in figures."""

from pathlib import Path

import pytest
from stage_models import net_program

import explorer

FILES = Path(__file__).with_name("mlir")


def drawn(name, **options):
    return explorer.open_mlir(FILES / f"{name}.mlir").draw(**options)


def edges(figure):
    labels = {node.id: node.label for node in figure.nodes}
    return {(labels[edge.source], labels[edge.target]) for edge in figure.edges}


def frames(figure):
    return [cluster.label for cluster in figure.clusters]


def test_a_tiled_matmul_shows_its_nest_which_closes():
    figure = drawn("tiled_matmul")
    assert frames(figure) == ["scf.for i = 0 to 128 step 32", "scf.for j = 0 to 96 step 32"]
    carried = {("c", "%rows"), ("%rows", "%acc"), ("tensor.insert_slice", "%acc")}
    assert carried | {("tensor.insert_slice", "output")} <= edges(figure)
    closed = drawn("tiled_matmul", collapse=figure.clusters[0].key)
    assert edges(closed) == {(x, frames(figure)[0]) for x in "abc"} | {
        (frames(figure)[0], "output")
    }


def test_a_scalar_loop_shows_its_test_and_both_branches():
    figure = drawn("collatz")
    assert frames(figure) == ["scf.while", "condition", "then", "else"]
    joined = {(x, "scf.if") for x in ("arith.trunci", "arith.addi", "arith.shrui")}
    assert joined | {("scf.if", "%n"), ("%steps = 0", "arith.addi")} <= edges(figure)


def test_blocks_pass_values_and_a_loop_has_its_back_edge():
    figure = drawn("blocks")
    assert frames(figure) == ["^bb0", "^bb2", "^bb3", "^bb1"]
    assert "then ^bb3, else ^bb1" in figure.to_svg()
    header = next(node.id for node in figure.nodes if node.label == "%i, %sum")
    assert len({edge.source for edge in figure.edges if edge.target == header}) == 2
    assert {("%i, %sum", "func.return"), ("cf.cond_br", "func.return")} <= edges(figure)


def test_a_write_in_a_callee_reaches_the_buffers_next_reader():
    figure = drawn("buffers")
    assert frames(figure) == ["@square", "affine.for i = 0 to 8"]
    wanted = {("in", "affine.load"), ("affine.store", "linalg.exp"), ("linalg.exp", "out, written")}
    assert wanted <= edges(figure)
    assert frames(drawn("buffers", function="@square")) == ["affine.for i = 0 to 8"]
    with pytest.raises(explorer.ExplorerError, match=r"no function 'sqare'.*square"):
        drawn("buffers", function="sqare")


def test_regions_of_any_dialect_are_frames():
    assert ("course.mix", "%current") in edges(drawn("own_dialect"))
    assert ("tensor.parallel_insert_slice", "scf.forall") in edges(drawn("forall"))


def test_with_no_main_each_function_is_drawn():
    assert frames(drawn("split")) == ["@f", "@f_2"]


def test_loops_that_differ_only_in_their_bounds_do_not_fold():
    loop = "affine.for %i = 0 to {} {{\naffine.store %x, %m[%i] : memref<9xf32>\n}}\n"
    body = "".join(map(loop.format, range(1, 7)))
    stage = explorer.open_mlir(f"func.func @f(%m: memref<9xf32>, %x: f32) {{\n{body}return\n}}")
    assert len(set(frames(stage.draw()))) == 6


def test_calls_that_double_at_each_level_or_never_end_are_drawn():
    call = "%{} = call @f{}(%{}) : (f32) -> f32\n"
    bodies = (
        call.format("y", (n + 1) % 40, "x") + call.format("z", (n + 1) % 40, "y") for n in range(40)
    )
    functions = (
        f"func.func @f{n}(%x: f32) -> f32 {{\n{x}return %z : f32\n}}\n"
        for n, x in enumerate(bodies)
    )
    assert "@f1" in explorer.open_mlir("".join(functions)).draw("f0").to_svg()


def test_the_inside_of_a_dispatch_and_the_blocks_of_its_llvm_ir():
    program = net_program("cpu")
    dispatch = max(program.dispatches, key=lambda x: x.flops or 0)
    inside = program.stages["flow"].draw(function=dispatch, depth=9)
    assert any(node.label.startswith("linalg.") and node.handles for node in inside.nodes)
    blocks = program.stages["llvm"].draw(function=dispatch, fold=False)
    order = [node.id for node in blocks.nodes]
    assert any(order.index(x.source) >= order.index(x.target) for x in blocks.edges)
    assert set(dispatch.handles) >= {x for node in blocks.nodes for x in node.handles} != set()
