"""Lavapipe stands in for other drivers: at other vector widths, with less, and with faults."""

import functools
import itertools
import os
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy
import pytest
import torch
import torch.nn.functional as F
from oracle import assert_close, assert_like_eager

import explorer
from explorer.compiler import process
from explorer.errors import DeviceError, FallbackWarning
from explorer.runtime import devices
from explorer.runtime.buffers import Buffer
from explorer.runtime.drivers.remote import RemoteSession
from explorer.runtime.vulkan import discovery
from explorer.target import gpus, vulkan

ROUNDING = {"rtol": 1e-4, "atol": 1e-4}
DRIVERS = {
    "128 bits": {"LP_NATIVE_VECTOR_WIDTH": "128"},
    "512 bits": {"LP_NATIVE_VECTOR_WIDTH": "512"},
    "portable": {"EXPLORER_VULKAN_TARGET": "portable"},
}
ROW_SUMS = """
func.func @sums(%x: tensor<4xNxf32>) -> tensor<4xf32> {
  %zeros = arith.constant dense<0.0> : tensor<4xf32>
  %y = linalg.reduce { arith.addf } ins(%x : tensor<4xNxf32>) outs(%zeros : tensor<4xf32>)
      dimensions = [1]
  return %y : tensor<4xf32>
}
"""


@pytest.fixture
def opened(monkeypatch):
    """Opens Vulkan afresh, with these variables set."""
    found = []

    def open(name="vulkan", **environment):
        for variable, value in environment.items():
            monkeypatch.setenv(variable, value)
        monkeypatch.setattr(devices, "_opened", {})
        monkeypatch.setattr(devices, "_vulkan", functools.cache(discovery.Discovery))
        found.append(devices.open_device(name))
        return found[-1]

    yield open
    for device in found:
        device._session.close()


def with_gpu(device, **changes):
    return replace(device, target=vulkan.target_for(replace(device.target.gpu, **changes)))


def sample(x, mask, image, table, ids):
    heads = table.view(1, 2, 5, 8)
    return (
        (x.sum(-1), x.amax(0), x.softmax(-1), F.layer_norm(x, x.shape[1:]), x @ x.T, x.argmax(-1)),
        (image[0, 0, :7, :5] > 0, ~mask, mask.any(1), mask.sum()),
        (F.max_pool2d(image, 3, 2, 1, return_indices=True), F.avg_pool2d(image, 3, 2, 1)),
        (F.adaptive_avg_pool2d(image, 4), F.conv2d(image, image[0, :, None, :3, :3], groups=3)),
        (F.embedding(ids, table), F.cross_entropy(table[:3], ids[0]), ids * 2**33 + 1),
        F.scaled_dot_product_attention(heads, heads, heads, is_causal=True),
    )


@pytest.mark.parametrize("driver", DRIVERS)
@pytest.mark.long_cases(but="portable")
def test_a_slice_is_right_and_stays_on_the_device(driver, opened):
    device = opened(**DRIVERS[driver])
    gpu = device.target.gpu
    if driver == "portable":
        assert gpu.features == gpus.BYTES and gpu.max_threads == 128
    else:
        assert gpu.subgroup_size * 32 == int(driver.split()[0])
    x, image, table = torch.randn(8, 256), torch.randn(2, 3, 9, 11), torch.randn(10, 8)
    mask, ids = torch.randn(7, 5) > 0, torch.tensor([[1, 7, 2]])
    assert_like_eager(sample, x, mask, image, table, ids, device=device, **ROUNDING)


def test_the_portable_target_keeps_layers_of_sizes_that_iree_vectorizes(opened):
    def model(x):
        attended = F.scaled_dot_product_attention(x, x, x, is_causal=True)
        return attended, F.max_pool2d(x, 2, return_indices=True)

    device = opened(**DRIVERS["portable"])
    program = assert_like_eager(model, torch.randn(2, 4, 16, 32), device=device, **ROUNDING)
    assert all(dispatch.workgroups for dispatch in program.dispatches)


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.long_cases("2")
def test_depthwise_convolutions_and_their_gradients(rank):
    convolve = (F.conv1d, F.conv2d, F.conv3d)[rank - 1]
    # Batch, channels, multiplier, stride and dilation.
    cases = [(1, 3, 1, 1, 1), (2, 5, 2, 2, 1), (1, 7, 1, 1, 2), (3, 17, 3, 2, 2)][
        : 4 if rank == 2 else 2
    ]

    def model(pairs):
        for (x, weight), (_, groups, _, stride, dilation) in zip(pairs, cases, strict=True):
            x, weight = x.clone().requires_grad_(), weight.clone().requires_grad_()
            with torch.enable_grad():
                y = convolve(x, weight, None, stride, 1, dilation, groups)
            yield y.detach(), torch.autograd.grad(y, (x, weight), y.detach())

    pairs = [
        (torch.randn(n, c, *(5, 6, 4)[:rank]), torch.randn(c * m, 1, *[3] * rank) / 3)
        for n, c, m, _, _ in cases
    ]
    assert_like_eager(lambda pairs: list(model(pairs)), pairs, device="vulkan", **ROUNDING)


def test_no_launch_is_past_the_limit_and_each_workgroup_runs_once():
    device = with_gpu(devices.open_device("vulkan"), max_workgroup_counts=(7, 65535, 65535))

    def model(x, rows, ids):
        return x.relu(), rows @ rows.T, rows.sum(0), rows.index_add(0, ids, rows[:2])

    inputs = torch.randn(64 * 23 + 1), torch.randn(37, 1031), torch.tensor([3, 3])
    program = assert_like_eager(model, *inputs, device=device, rtol=1e-3, atol=1e-3)
    launches = [dispatch.workgroups for dispatch in program.dispatches]
    assert max(x for x, _, _ in launches) <= 7 and sum(y > 1 for _, y, _ in launches) >= 3
    dynamic = explorer.trace(torch.neg, explorer.dynamic(torch.ones(9), 0)).compile(device)
    assert torch.equal(dynamic(inputs[0]), -inputs[0])


def test_a_long_launch_is_folded_in_a_kernel_with_workgroup_memory():
    x, w = torch.randint(5, (70_001, 3)).float(), torch.randint(5, (3, 7)).float()
    program = assert_like_eager(lambda x, w: (x @ w).clamp(-2, 20), x, w, device="vulkan")
    assert program.dispatches[0].workgroups[1] > 1
    assert 'Store "Workgroup"' in program.stages["spirv"].to_string()


def test_on_a_driver_that_cuts_loops_only_long_ones_go_to_the_host():
    device = with_gpu(devices.open_device("vulkan"), max_loop_turns=65535)
    short = torch.randn(3, 301)
    assert_like_eager(lambda x: (x.argmax(), x @ x.T), short, device=device, **ROUNDING)
    explorer.trace(torch.tanh, explorer.dynamic(short, 0)).compile(device, strict=True)
    for x in (torch.randn(70_001), explorer.dynamic(torch.randn(9), 0)):
        with pytest.warns(FallbackWarning, match="ends a kernel's loops after 65,535 iterations"):
            explorer.trace(torch.amax, x).compile(device)


def test_sign_extensions_that_are_hidden_from_the_driver_keep_their_values():
    device = with_gpu(devices.open_device("vulkan"), miscompares_sign_extensions=True)
    types = (torch.int8, torch.int16, torch.int32)
    xs = [
        torch.tensor([torch.iinfo(t).min, -1, 0, torch.iinfo(t).max] * 64, dtype=t) for t in types
    ]
    program = assert_like_eager(lambda xs: [(x.long(), x.int()) for x in xs], xs, device=device)
    kernels = str(program.stages["spirv"])
    assert "spirv.UConvert" in kernels and "spirv.SConvert" not in kernels


@pytest.fixture
def faulty(monkeypatch, tmp_path):
    """Changes what the driver gives back."""
    download = RemoteSession.download

    def install(fault):
        monkeypatch.setenv("EXPLORER_CACHE", str(tmp_path))
        monkeypatch.setattr(RemoteSession, "download", lambda *args: fault(download(*args)))

    return install


def test_what_fails_the_self_test_is_compiled_around_and_remembered(faulty, opened):
    def fault(result):
        if result.dtype == numpy.float64:
            return result.astype("f4").astype("f8")
        if result.shape == (9,) and next(comparisons) == 0:  # until it is compiled around
            return result + 1
        return result.clip(max=65535) if result.dtype == numpy.int32 else result

    comparisons = itertools.count()
    faulty(fault)
    target = opened().target
    assert target.gpu.max_loop_turns == 65535 and target.gpu.miscompares_sign_extensions
    assert torch.float64 not in target.dtypes and torch.float16 in target.dtypes
    faulty(lambda result: pytest.fail("the self-test ran again"))
    assert opened().target == target


def test_a_driver_that_sums_wrongly_is_refused(faulty, opened):
    faulty(lambda result: result / 2 if result.shape == (16,) else result)
    with pytest.raises(DeviceError, match="wrong result in the self-test's row_sums"):
        opened()


def test_unusable_gpus_do_not_hide_a_usable_one(opened, monkeypatch):
    (real,) = discovery._listed()[-1:]
    old = replace(real, name="Old", api=(1, 2))
    gone = replace(real, name="Gone", path="GPU-0")
    monkeypatch.setattr(discovery, "_listed", lambda: [old, gone, real])
    with pytest.warns(UserWarning) as warned:
        device = opened()
    assert "Old is left out: it has Vulkan 1.2" in str(warned[0].message)
    assert "Gone is left out" in str(warned[1].message)
    assert_like_eager(torch.neg, torch.randn(4), device=device)


def test_a_crash_of_the_driver_is_an_error_and_the_next_call_works(opened):
    device, x = opened(), torch.randn(4, 3)
    model = torch.nn.Linear(3, 2).requires_grad_(False)
    program = assert_like_eager(model, x, device=device)
    held = Buffer.on_device(device, Buffer(x).on(device), x.dtype)
    os.kill(device.session.process.pid, signal.SIGKILL)
    with pytest.raises(DeviceError, match=r"driver crashed \(SIGKILL\)"):
        held.copy()
    assert_close(program(x), model(x))


def test_a_binary_from_elsewhere_is_refused_only_where_it_would_be_wrong(opened):
    flags = "--iree-hal-target-device=vulkan", "--iree-vulkan-target=llvmpipe"
    shuffles, loops = (
        process.output_of([process.tool("iree-compile"), "-", *flags], ROW_SUMS.replace("N", n))
        for n in ("256", "8192")
    )
    device = opened(LP_NATIVE_VECTOR_WIDTH="256")
    assert explorer.load_vmfb(shuffles, device).sums(torch.ones(4, 256)).tolist() == [256] * 4
    with pytest.raises(DeviceError, match="loops that may exceed"):
        explorer.load_vmfb(loops, with_gpu(device, max_loop_turns=65535))
    device = opened(LP_NATIVE_VECTOR_WIDTH="128")
    assert explorer.load_vmfb(loops, device).sums(torch.ones(4, 8192)).tolist() == [8192] * 4
    with pytest.raises(DeviceError, match="subgroups of 8, and this device's have 4"):
        explorer.load_vmfb(shuffles, device)


def state_of(pid):
    """T for a stopped process, and Z for one that has ended."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0]
    except OSError:
        return "Z"


def soon(condition):
    return any(time.sleep(0.05) or condition() for _ in range(1200))


def test_an_idle_driver_sleeps_and_wakes_for_a_call():
    x = torch.randn(4)
    program = explorer.trace(torch.neg, x).compile("vulkan")
    for _ in range(3):
        assert torch.equal(program(x), -x)
        assert soon(lambda: state_of(program.device.session.process.pid) == "T")


BESIDE_MLIR = """
import sys, torch, explorer
x = torch.randn(4, 4)
for step in sys.argv[1:]:
    if step == "import":
        import mlir.ir, mlir.execution_engine
        with mlir.ir.Context():
            mlir.execution_engine.ExecutionEngine(mlir.ir.Module.parse(""))
    else:
        x = x[1:]  # a kernel that the driver has not seen
        program = explorer.trace(torch.tanh, x).compile(step)
        torch.testing.assert_close(program(x), x.tanh())
print(program.device.session.process.pid, flush=True)
sys.stdin.read()
"""


@pytest.mark.parametrize("first", [(), ("vulkan",)], ids=["mlir first", "vulkan first"])
@pytest.mark.long_cases("vulkan first")
def test_it_runs_beside_mlirs_own_llvm_and_ends_with_its_parent(first):
    command = [sys.executable, "-c", BESIDE_MLIR, *first, "import", "mlir-jit", "vulkan"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        driver = int(parent.stdout.readline())
        assert soon(lambda: state_of(driver) == "T")
        parent.kill()
    assert soon(lambda: state_of(driver) == "Z")
