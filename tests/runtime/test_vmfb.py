import math
import subprocess
import sys
from pathlib import Path

import numpy
import pytest
import torch
from vmfb_sources import ARITHMETIC, COUNTER, compiled

import explorer
from explorer import ExplorerError


@pytest.fixture
def arithmetic():
    return explorer.load_vmfb(compiled(ARITHMETIC), "vmvx")


@pytest.mark.parametrize(
    ("name", "device"),
    [
        ("llvm-cpu", "cpu"),
        ("dylib-llvm-aot", "cpu"),
        ("local-task", "cpu"),
        ("vulkan", "vulkan"),
        ("vulkan-spirv", "vulkan"),
        ("vmvx", "vmvx"),
    ],
)
def test_a_file_is_mapped_and_runs_on_a_device_named_by_driver_or_backend(tmp_path, name, device):
    path = tmp_path / "x.vmfb"
    path.write_bytes(compiled(ARITHMETIC, device))
    module = explorer.load_vmfb(path, device=name)
    x = torch.randn(5)
    assert torch.equal(module.add(x, x), x + x)
    assert str(path) in Path("/proc/self/maps").read_text()


def test_results_are_of_the_arguments_kind(arithmetic):
    x = numpy.arange(6, dtype=numpy.float32)[::-2]
    result = arithmetic["add"](x, x)
    assert type(result) is numpy.ndarray and result.tolist() == [10, 6, 2]
    strided = torch.arange(6.0, requires_grad=True)[::2]
    assert torch.equal(arithmetic.add(strided, x), torch.full((3,), 5.0))
    assert torch.equal(arithmetic.add([1, 2], [0.5, True]), torch.tensor([1.5, 3.0]))
    assert arithmetic.nothing() is None


def test_scalars_take_the_types_of_the_signature(arithmetic):
    results = arithmetic.name(True, 3, 1, numpy.int64(2**40), torch.tensor(100))
    assert results == (1, 3.0, True, 2**40, -56)
    assert [type(x) for x in results] == [int, float, bool, int, int]
    count, x, *_ = arithmetic.name(count=-(2**31), input1=math.inf, input2=0, input3=0, input4=0)
    assert (count, x) == (-(2**31), math.inf)
    boxed = arithmetic.boxed(7, True, [0, 255], 2)
    assert [x.dtype for x in boxed] == [torch.int32, torch.bool, torch.uint8, torch.float16]
    assert [x.tolist() for x in boxed] == [7, True, [0, 255], 2.0]


def test_types_that_numpy_or_our_own_programs_lack(arithmetic):
    results = arithmetic.exotic([1 + 2j], [2**32 - 1], [1.5], -0.25)
    assert [x.item() for x in results[:3]] == [1 + 2j, 2**32 - 1, 1.5]
    assert results[3] == -0.25


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        ("name", (2**31, 0, 0, 0, 0)),
        ("name", (0, 1e39, 0, 0, 0)),
        ("name", (0, 10**400, 0, 0, 0)),
        ("name", (0, 0, 2, 0, 0)),
        ("name", (0, 0, 0, 2**63, 0)),
        ("name", (0, 0, 0, 0, -129)),
        ("boxed", (2**31, True, [0, 0], 0)),
        ("boxed", (0, True, [0, -1], 0)),
        ("boxed", (0, True, [0, 0], 70000.0)),
    ],
)
def test_an_overflow_is_refused(arithmetic, function, arguments):
    with pytest.raises(ExplorerError, match="overflows"):
        arithmetic[function](*arguments)


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        ("name", (1.5, 0, 0, 0, 0), "count must be i32, and is 1.5"),
        ("name", ("1", 0, 0, 0, 0), "count must be i32, and is a str"),
        ("name", (torch.ones(2), 0, 0, 0, 0), "count must be i32"),
        ("add", (numpy.ones(2), [1, 1]), r"must be tensor<\?xf32>, and is f64\[2\]"),
        ("add", (torch.ones(1, 2), [1, 1]), r"and is f32\[1, 2\]"),
        ("add", ([[1], [1, 2]], None), "is a list"),
        ("add", ([1],), "takes 2 arguments, and was given 1"),
    ],
)
def test_a_wrong_argument_is_named(arithmetic, function, arguments, message):
    with pytest.raises(ExplorerError, match=message):
        arithmetic[function](*arguments)


def test_a_module_without_declared_types_checks_its_own_arguments():
    program = explorer.trace(lambda x, y: (x * y, x > 0), torch.ones(2), torch.ones(())).compile(
        "cpu"
    )
    module = explorer.load_vmfb(program.plan.compiled[0].binary.code)
    assert list(module) == ["graph"]
    product, positive = module.graph(torch.tensor([-1.0, 2.0]), 3.0)
    assert (product.tolist(), positive.tolist()) == ([-3, 6], [False, True])
    assert positive.dtype == torch.bool
    with pytest.raises(ExplorerError, match="shape dimension 0 mismatch"):
        module.graph(torch.ones(3), 3.0)


def test_a_missing_function_lists_those_that_exist(arithmetic):
    with pytest.raises(ExplorerError, match=r"no function 'mul'.*add, name, boxed"):
        arithmetic.mul([1], [1])
    with pytest.raises(KeyError):
        arithmetic["mul"]
    assert not hasattr(arithmetic, "mul") and "add" in arithmetic and "add" in dir(arithmetic)


def test_a_module_added_later_calls_an_earlier_one(arithmetic):
    arithmetic.add([1], [1])
    counter = explorer.load_vmfb(compiled(COUNTER), context=arithmetic)
    counter.double([1])
    doubled, count = counter.double([1, 2])
    assert (doubled.tolist(), count) == ([2, 4], 2)
    with pytest.raises(ExplorerError, match=r"named 'counter'.*hal, arithmetic, counter"):
        explorer.load_vmfb(compiled(COUNTER), context=arithmetic)
    with pytest.raises(ExplorerError, match="is on vmvx"):
        explorer.load_vmfb(compiled(COUNTER), "cpu", context=arithmetic)
    assert counter.double([1])[1] == 3


def test_a_module_that_calls_a_missing_one_is_refused():
    with pytest.raises(ExplorerError, match=r"'arithmetic' not registered.*modules are: hal"):
        explorer.load_vmfb(compiled(COUNTER))


@pytest.mark.parametrize("kept", [0, 10, 300, 3000])
def test_a_truncated_file_is_refused(tmp_path, kept):
    (tmp_path / "x.vmfb").write_bytes(compiled(ARITHMETIC)[:kept])
    with pytest.raises(ExplorerError, match=r"x.vmfb is (empty|truncated)"):
        explorer.load_vmfb(tmp_path / "x.vmfb")


def test_a_missing_file_is_refused(tmp_path):
    with pytest.raises(ExplorerError, match=r"x.vmfb cannot be read"):
        explorer.load_vmfb(tmp_path / "x.vmfb")


@pytest.mark.parametrize(
    ("flags", "device", "message"),
    [
        ((), "vulkan", "compiled for the cpu device, not for vulkan"),
        (("--iree-llvmcpu-target-cpu=bdver2",), "cpu", "with fma4.*which this one lacks"),
        (
            ("--iree-llvmcpu-target-cpu=x86-64", "--iree-llvmcpu-target-cpu-features=-fma4,+fma4"),
            "cpu",
            "with fma4, which this one lacks",
        ),
        (
            (
                "--iree-llvmcpu-target-triple=riscv64-unknown-elf",
                "--iree-llvmcpu-target-cpu=generic-rv64",
                "--iree-llvmcpu-target-cpu-features=+m,+f,+d",
                "--iree-llvmcpu-target-abi=lp64d",
            ),
            "cpu",
            r"another kind of processor \(embedded-elf-riscv_64",
        ),
    ],
)
def test_a_binary_for_other_hardware_is_refused(flags, device, message):
    with pytest.raises(ExplorerError, match=message):
        explorer.load_vmfb(compiled(ARITHMETIC, "cpu", *flags), device)


def test_a_feature_that_the_binary_turns_off_is_not_asked_of_the_processor():
    """This is what "host" becomes in a virtual machine that hides part of its processor."""
    flags = (
        "--iree-llvmcpu-target-cpu=bdver2",
        "--iree-llvmcpu-target-cpu-features=-fma4,-lwp,-sse4a,-tbm,-xop",
    )
    vmfb = compiled(ARITHMETIC, "cpu", *flags)
    assert b"+fma4" in vmfb
    assert explorer.load_vmfb(vmfb, "cpu").add([1], [2]).tolist() == [3]


def test_overwriting_a_mapped_file_does_not_end_the_process(tmp_path):
    for name in ("freed", "kept"):
        (tmp_path / name).write_bytes(compiled(ARITHMETIC, "cpu"))
    script = """
import gc, explorer
freed, kept = map(explorer.load_vmfb, ["freed", "kept"])
add = freed.add
add([1], [2]), kept.add([1], [2])
for name in ("freed", "kept"):
    open(name, "wb").close()
try:
    add([1], [2])
except explorer.ExplorerError as error:
    print(error)
del freed, add
gc.collect()
"""
    run = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    assert "freed has been overwritten" in run.stdout
