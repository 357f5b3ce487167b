import subprocess

import pytest
import torch
import torchvision
import transformers
from torch import nn

import explorer
from explorer.compiler.process import tool

ABSENT = {
    **{"x86-64-avx2": "%ymm", "x86-64-avx512": "%zmm", "aarch64": "fmla", "riscv64": "vfma"},
    **{"wasm32": "f32x4", "cuda": ".entry", "hip": "s_endpgm", "metal": "kernel void"},
}


@pytest.fixture(scope="module")
def net():
    model = nn.Sequential(nn.Linear(256, 256), nn.Tanh())
    return explorer.trace(model, torch.randn(128, 256))


@pytest.mark.parametrize("target", ABSENT)
def test_an_absent_chip_has_linked_code(net, target):
    lowered = net.lower(target, disable="fuse-epilogues")
    code = list(lowered.stages.values())[-1]
    assert ABSENT[target] in code.to_string() and not lowered.fallbacks
    assert set(code.kernels) == {dispatch.kernel for dispatch in lowered.dispatches}
    assert code.lines(module="0") and code.lines(module="1")
    if code.name == "asm":  # by line, so not all of a kernel
        assert len(code.lines(module="1")) < sum(b - a for a, b in code.kernels.values())
    with pytest.raises(explorer.DeviceError, match=rf"lower\('{target}'\)"):
        net.compile(target)


def real_model(name):
    if name == "resnet18":
        return explorer.trace(torchvision.models.resnet18().eval(), torch.randn(1, 3, 224, 224))
    sizes = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
    minilm = transformers.BertModel(transformers.BertConfig(**sizes)).eval()
    return explorer.trace(minilm, torch.randint(0, 1000, (1, 128)))


@pytest.mark.parametrize("name", ["resnet18", "minilm"])
@pytest.mark.parametrize("target", ["cpu", "vulkan", *ABSENT])
@pytest.mark.long_cases(but="aarch64-minilm")
def test_real_models_lower_and_their_boundaries_have_reasons(name, target):
    lowered = real_model(name).lower(target)
    assert not lowered.fallbacks and list(lowered.stages.values())[-1].kernels
    known = [dispatch.boundary is not None for dispatch in lowered.dispatches]
    assert sum(known) >= 0.9 * len(known)


@pytest.mark.parametrize(("target", "lanes"), [("avx2", 8), ("AVX512", 16), ("arm64", 4)])
def test_our_kernel_fills_the_targets_registers_and_llvm_mca_sees_it(net, target, lanes):
    found = net.lower(target).stages["asm"].estimate()
    name, count = next(iter(found.instructions.items()))
    assert name.startswith(("vfmadd", "fmla")) and found.flops == 2 * lanes * count
    assert found.cycles == pytest.approx(count / 2, rel=0.2) and 0.8 < found.share_of_peak <= 1
    assert found.limit in found.ports


def test_a_scalar_loop_is_far_from_the_peak():
    lowered = explorer.trace(lambda a: a @ a, torch.ones(200, 200)).lower("mlir-jit")
    assert 0 < lowered.stages["asm"].estimate().share_of_peak < 0.15
    with pytest.raises(explorer.ExplorerError, match="assembly"):
        lowered.stages["loops"].estimate()


def test_diff_shows_the_schedule_and_the_instructions(net):
    narrow, wide = (
        net.lower("avx2", schedule=explorer.Schedule("linear").tile(4, n, 1).vectorize())
        for n in (8, 16)
    )
    found = explorer.diff(narrow, wide)
    assert "-.tile(4, 8, 1)\n+.tile(4, 16, 1)" in found.schedule and "Instructions" in repr(found)
    assert found.instructions["vfmadd231ps"][0] < found.instructions["vfmadd231ps"][1]
    assert "%ymm," in found.assembly and "%ymm1" not in found.assembly
    assert not explorer.diff(wide, wide).assembly


def test_irees_tools_run_a_saved_kernel(net, tmp_path):
    for dispatch in net.lower("cpu").dispatches[-2:]:
        dispatch.save(tmp_path / "one kernel.mlir")
        _, compile, run = (tmp_path / "one kernel.mlir").read_text().splitlines()[:3]
        script = f"{compile[3:]} && {run[3:]} --benchmark_min_time=1x".replace(
            "iree-compile", tool("iree-compile")
        )
        done = subprocess.run(script, shell=True, cwd=tmp_path, capture_output=True, text=True)
        assert dispatch.kernel in done.stdout, done.stderr


@pytest.mark.parametrize(
    "flags", [["--iree-llvmcpu-target-cpu=haswell"], "\N{EN DASH}iree-llvmcpu-target-cpu haswell"]
)
def test_flags_reach_the_compiler_and_our_tiles(net, flags):
    lowered, usual = net.lower("avx512", flags=flags), net.lower("avx512")
    assert "%zmm" not in lowered.stages["asm"].to_string() and lowered.target.registers.lanes == 8
    assert lowered.plan.compiled[0].binary.code != usual.plan.compiled[0].binary.code
    assert "haswell" in lowered.stages.command


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--iree-opt-levl=O1", "Did you mean --iree-opt-level"),
        ("--iree-opt-level=O9", "not a valid"),
        ("--iree-input-demote-f32-to-f16", "what the numbers mean"),
        ("--iree-execution-model=inline-static", "how the program is called"),
        ("--iree-hal-target-device=cuda", "the target decides"),
        ("--iree-preprocessing-pass-pipeline=builtin.module(canonicalise)", "'canonicalize'"),
    ],
)
def test_a_bad_flag_is_refused(net, flag, words):
    with pytest.raises(explorer.CompileError, match=words):
        net.compile("cpu", flags=[flag])


def test_a_flag_that_fails_on_kernels_sends_no_op_to_the_host(net):
    with pytest.raises(explorer.CompileError, match="With --iree-cuda-target=sm_1, the compiler"):
        net.lower("cuda", flags="--iree-cuda-target=sm_1")


def test_a_mistyped_pass_gets_the_nearest(net):
    with pytest.raises(explorer.ExplorerError, match="Did you mean 'canonicalize'"):
        net.lower().stages["linalg"].apply("canonicalise")


def test_the_jit_takes_llvms_level():
    x = torch.randn(64, 64)
    plain, usual = (explorer.trace(torch.neg, x).compile("mlir-jit", flags=y) for y in ("-O0", ()))
    assert plain.verify(x) and plain.stages["asm"].to_string() != usual.stages["asm"].to_string()
