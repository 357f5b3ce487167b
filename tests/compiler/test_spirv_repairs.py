"""Each repair on a kernel written for it. No name in these is one that IREE's printer gives."""

from dataclasses import replace

import pytest

from explorer.compiler import process
from explorer.compiler.iree import repairs
from explorer.compiler.iree.spirv import kernels
from explorer.target import Fault, vulkan
from explorer.target.gpus import Gpu

MODULE = """
!ids = !spirv.ptr<vector<3xi32>, Input>
!shared = !spirv.ptr<!spirv.array<64 x f32>, Workgroup>
!cell = !spirv.ptr<f32, Workgroup>
hal.executable private @program {
  hal.executable.variant public @gpu target(<"vulkan-spirv", "vulkan-spirv-fb">) {
    hal.executable.export public @own_dispatch_0 ordinal(0)
        layout(#hal.pipeline.layout<bindings = []>)
        count(%device: !hal.device) -> (index, index, index) {
      %many = arith.constant COUNT : index  %one = arith.constant 1 : index
      hal.return %many, %one, %one : index, index, index
    }
    builtin.module {
      spirv.module Logical GLSL450 requires #spirv.vce<v1.0, [Shader], []> {
        spirv.GlobalVariable @__builtin__LocalInvocationId__ built_in("LocalInvocationId") : !ids
        spirv.GlobalVariable @__builtin__WorkgroupId__ built_in("WorkgroupId") : !ids
        spirv.GlobalVariable @memory : !shared
        spirv.func @own_dispatch_0() "None" {
          %first = spirv.Constant 0 : i32  %step = spirv.Constant 1 : i32
          %end = spirv.Constant 50 : i32  %half = spirv.Constant 0.5 : f32
          %threads = spirv.mlir.addressof @__builtin__LocalInvocationId__ : !ids
          %groups = spirv.mlir.addressof @__builtin__WorkgroupId__ : !ids
          %array = spirv.mlir.addressof @memory : !shared
          %thread = spirv.Load "Input" %threads : vector<3xi32>
          %group = spirv.Load "Input" %groups : vector<3xi32>
          %x = spirv.CompositeExtract %thread[0 : i32] : vector<3xi32>
          %block = spirv.CompositeExtract %group[0 : i32] : vector<3xi32>
          %own = spirv.AccessChain %array[%x] : !shared, i32 -> !cell
          BODY
          spirv.Return
        }
        spirv.EntryPoint "GLCompute" @own_dispatch_0
        spirv.ExecutionMode @own_dispatch_0 "LocalSize", 64, 2, 1
      }
    }
  }
}"""
STORE = 'spirv.Store "Workgroup" %own, %half : f32\n'
READ_OWN = '%value = spirv.Load "Workgroup" %own : f32\n'
NEIGHBOUR = """%next = spirv.IAdd %x, %step : i32
    %other = spirv.AccessChain %array[%next] : !shared, i32 -> !cell\n"""
READ_NEIGHBOUR = '%value = spirv.Load "Workgroup" %other : f32\n'
BARRIER = "spirv.ControlBarrier"


def only_if(value, body):
    return f"""%holds = spirv.SLessThan {value}, %end : i32
    spirv.mlir.selection {{
      spirv.BranchConditional %holds, ^then, ^after
    ^then: {body} spirv.Branch ^after
    ^after: spirv.mlir.merge
    }}"""


def loop(end, body="", name="i"):
    return f"""spirv.mlir.loop {{
      spirv.Branch ^test(%first : i32)
    ^test(%{name}: i32): %more_{name} = spirv.SLessThan %{name}, {end} : i32
      spirv.BranchConditional %more_{name}, ^body, ^after
    ^body: {body} %next_{name} = spirv.IAdd %{name}, %step : i32
      spirv.Branch ^test(%next_{name} : i32)
    ^after: spirv.mlir.merge
    }}"""


def repaired(fault, body, count=1, **gpu):
    target = replace(vulkan.target_for(Gpu("test", **gpu)), faults={fault})
    mlir = MODULE.replace("BODY", body).replace("COUNT", str(count))
    module = repairs.with_repairs(mlir, target).parse()
    with module.context:
        (kernel,) = kernels.kernels_of(module)
    return module, kernel


def accesses_and_barriers(kernel):
    """Each with the op that it lies in."""
    ops = kernel.ops(kernels.LOAD, kernels.STORE, BARRIER)
    kept = (op for op in ops if op.name == BARRIER or kernels.storage_class(op) == "Workgroup")
    return [f"{op.name.split('.')[-1]} in {op.parent.name.split('.')[-1]}" for op in kept]


def test_a_selection_that_some_threads_skip_is_split_around_a_barrier():
    body = only_if("%x", NEIGHBOUR + STORE + READ_NEIGHBOUR)
    _, kernel = repaired(Fault.MISSING_BARRIERS, body)
    barrier = "ControlBarrier in func"
    expected = [barrier, "Store in selection", barrier, "Load in selection"]
    assert accesses_and_barriers(kernel) == expected


@pytest.mark.parametrize(
    ("around", "name"),
    [(lambda x: only_if("%block", x), "selection"), (lambda x: loop("%end", x), "loop")],
)
def test_barriers_go_inside_what_all_threads_run_alike(around, name):
    _, kernel = repaired(Fault.MISSING_BARRIERS, around(NEIGHBOUR + STORE + READ_NEIGHBOUR))
    ops = ["ControlBarrier", "Store", "ControlBarrier", "Load"]
    assert accesses_and_barriers(kernel) == [f"{op} in {name}" for op in ops]


def test_no_barrier_goes_into_a_loop_whose_length_differs_between_threads():
    _, kernel = repaired(Fault.MISSING_BARRIERS, STORE + loop("%x", NEIGHBOUR + READ_NEIGHBOUR))
    assert [op.parent.name for op in kernel.ops(BARRIER)] == ["spirv.func"] * 2


def test_threads_that_keep_to_their_own_cells_get_no_barrier():
    _, kernel = repaired(Fault.MISSING_BARRIERS, STORE + READ_OWN)
    assert accesses_and_barriers(kernel) == ["Store in func", "Load in func"]


@pytest.mark.parametrize(("body", "size"), [(STORE + READ_OWN, [64, 1, 1]), (STORE, [64, 2, 1])])
def test_an_unread_axis_is_dropped_where_its_threads_would_update_memory(body, size):
    _, kernel = repaired(Fault.TWIN_THREADS, body)
    assert kernel.workgroup_size == size


def test_a_stage_that_updates_memory_runs_once_along_an_axis_that_only_others_read():
    later = "\n%y = spirv.CompositeExtract %thread[1 : i32] : vector<3xi32>\n"
    body = loop("%x", READ_OWN + STORE) + later + loop("%y", READ_OWN + STORE, name="j")
    _, kernel = repaired(Fault.TWIN_THREADS, body)
    assert [op.parent.name for op in kernel.ops(kernels.LOOP)] == [kernels.SELECTION, "spirv.func"]
    (test,) = kernel.ops("spirv.IEqual")
    assert test.operands[0].owner.attributes["indices"][0].value == 1
    assert kernel.workgroup_size == [64, 2, 1]


@pytest.mark.parametrize(("count", "launch"), [(65535, [65535, 1, 1]), (70001, [35001, 2, 1])])
def test_a_long_launch_is_folded_and_its_spare_workgroups_return(count, launch):
    _, kernel = repaired(Fault.WORKGROUP_LIMIT, STORE, count)
    (returned,) = kernels.within(kernel.export, "hal.return")
    assert list(map(kernels.constant_of, returned.operands)) == launch
    ends = [kernels.constant_of(op.operands[1]) for op in kernel.ops("spirv.UGreaterThanEqual")]
    assert ends == [count] * (launch[1] > 1) and len(kernel.ops("spirv.Return")) == launch[1]


def test_loops_are_counted_through_their_nesting():
    nest = loop("%end", loop("%end", name="j"))
    repaired(Fault.LOOP_LIMIT, nest, max_loop_turns=2653)
    with pytest.raises(process.Failed, match="may need 2,652"):
        repaired(Fault.LOOP_LIMIT, nest, max_loop_turns=2652)
    with pytest.raises(process.Failed, match="a dynamic number"):
        repaired(Fault.LOOP_LIMIT, loop("%block"), max_loop_turns=2653)


def test_a_widening_is_spelled_out_and_a_narrowing_is_left():
    body = "%a = spirv.SConvert %thread : vector<3xi32> to vector<3xi64>\n"
    _, kernel = repaired(Fault.SIGN_EXTENSION, body + "%b = spirv.SConvert %x : i32 to i8")
    assert [str(op.result.type) for op in kernel.ops("spirv.SConvert")] == ["i8"]
    (difference,) = kernel.ops("spirv.ISub")
    assert difference.operands[1].owner.attributes["value"].get_splat_value().value == 2**31


def test_only_a_divisor_that_may_be_a_constant_zero_is_guarded():
    body = READ_OWN + "%counted = spirv.ConvertSToF %x : i32 to f32\n"
    body += "".join(f"spirv.FDiv %value, %{x} : f32\n" for x in ("half", "value", "counted"))
    _, kernel = repaired(Fault.ZERO_DIVISOR, body)
    (choice,) = kernel.ops("spirv.Select")
    assert choice.operands[2].owner.operands[1] == kernel.ops("spirv.ConvertSToF")[0].result


def test_float_controls_are_those_of_the_device_and_leave_multiply_adds_fusible():
    body = """%a = spirv.FMul %half, %half : f32  %b = spirv.FAdd %a, %half : f32
        %c = spirv.FSub %b, %half : f32"""
    module, kernel = repaired(
        Fault.NO_FLOAT_CONTROLS, body, features=frozenset({"shaderDenormPreserveFloat32"})
    )
    assert [op.name for op in kernel.ops() if "no_contraction" in op.attributes] == ["spirv.FSub"]
    assert '"DenormPreserve", 32' in str(module) and "SignedZero" not in str(module)
    required = str(kernel.function.parent.attributes["vce_triple"])
    assert all(x in required for x in ("Shader", "DenormPreserve", "SPV_KHR_float_controls"))


def test_a_kernel_that_cannot_be_read_is_not_passed_over():
    mlir = MODULE.replace("BODY", "").replace("COUNT", "1").replace("LocalSize", "LocalSizeHint")
    with pytest.raises(KeyError, match="own_dispatch_0"):
        repairs.with_repairs(mlir, vulkan.TARGET)
