import pytest
from stage_models import net_program

from explorer import ExplorerError
from explorer.compiler.text_diff import unified
from explorer.compiler.upstream.client import UPSTREAM


@pytest.fixture(scope="module")
def program():
    return net_program()


def test_each_listed_pass_changed_something(program):
    passes = program.stages["flow"].passes()
    assert len(passes) > 10 and all(each.diff for each in passes)
    formed = passes["iree-dispatch-creation-form-dispatch-regions"]
    assert formed.op_change > 0
    assert any(x.startswith("+") and "flow.dispatch.region" in x for x in formed.diff.split("\n"))


@pytest.mark.parametrize(
    ("before", "stage"), [("linalg", "flow"), ("flow", "stream"), ("hal", "vm")]
)
def test_the_changes_add_up_to_the_difference_between_stages(program, before, stage):
    gained = len(program.stages[stage].ops) - len(program.stages[before].ops)
    assert sum(each.op_change for each in program.stages[stage].passes()) == gained


def test_a_pass_on_many_functions_is_listed_once(program):
    assert max(len(each.changes) for each in program.stages["stream"].passes()) > 1


def test_a_dispatch_is_followed_down_to_machine_code(program):
    dispatch = next(d for d in program.dispatches if d.matmul_flops and "first" in d.modules)
    names = [each.name for each in program.stages["llvm"].passes(dispatch)]
    assert names.index("iree-convert-to-llvm") < names.index("InstCombinePass")
    assert "virt-reg-rewriter" in [
        each.name for each in program.stages["asm"].passes(dispatch.index)
    ]
    others = {d.kernel for d in program.dispatches} - {dispatch.kernel}
    first = program.stages["hal"].passes(dispatch.name)[0]
    assert dispatch.kernel in first.before and not any(x in first.before for x in others)
    with pytest.raises(ExplorerError, match="no dispatch 'nope'"):
        program.stages["llvm"].passes("nope")


def test_spirv_has_the_passes_of_its_heaviest_kernel():
    passes = net_program("vulkan").stages["spirv"].passes()
    assert "conv" in passes.title and "iree-convert-to-spirv" in [each.name for each in passes]
    assert all("-" in each.name or each.name in ("cse", "canonicalize") for each in passes)


def test_mlir_jit_has_the_textbook_passes():
    stages = net_program("mlir-jit").stages
    assert "convert-torch-to-linalg" in [each.name for each in stages["linalg"].passes()]
    assert "memref.alloc" in stages["bufferized"].passes()["one-shot-bufferize"].diff
    loops = stages["loops"].passes()["convert-linalg-to-loops"]
    assert loops.op_change > 0 and "scf.for" in loops.diff
    UPSTREAM.parse(loops.after)


BEFORE = """#map = affine_map<(d0) -> (d0)>
#map1 = affine_map<(d0) -> (0)>
func.func @f(%arg0: f32, %arg1: f32) -> f32 {
  %0 = math.exp %arg0 {map = #map} : f32
  %1 = arith.subf %arg0, %arg1 {map = #map1} : f32
  %2 = math.sin %1 : f32
  return %2 : f32
}"""


def changes(before, after):
    return [line for line in unified(before, after).split("\n") if line.startswith(("+", "-"))]


def test_a_diff_ignores_renumbering():
    after = """#map = affine_map<(d0) -> (0)>
func.func @f(%a: f32, %b: f32) -> f32 {
  %0 = arith.subf %a, %b {map = #map} : f32
  %1 = math.sin %0 : f32
  return %1 : f32
}"""
    assert changes(BEFORE, after) == ["-" + BEFORE.split("\n")[n] for n in (0, 3)]
    assert not unified(BEFORE, BEFORE.replace("%1", "%7"))


@pytest.mark.parametrize(
    ("old", "new"),
    [("%arg0, %arg1 {", "%arg1, %arg0 {"), ("sin %1", "sin %0"), ("= #map1}", "= #map}")],
)
def test_a_diff_shows_a_change_of_operand(old, new):
    removed, added = changes(BEFORE, BEFORE.replace(old, new))
    assert old in removed and new in added
