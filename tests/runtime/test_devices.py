import os
import subprocess
import sys

import pytest
import torch
from oracle import assert_like_eager

import explorer
from explorer.errors import DeviceError
from explorer.runtime.devices import open_device

WITHOUT_VULKAN = """
import torch, explorer
print([device.name for device in explorer.devices()])
computation = explorer.trace(torch.neg, torch.ones(1))
try:
    computation.compile("vulkan")
except explorer.ExplorerError as error:
    print(error)
print(computation.compile().device.name)
"""


def test_the_listed_devices_have_real_names_and_are_opened_once():
    found = {device.name: device for device in explorer.devices()}
    assert {"cpu", "vulkan", "vmvx", "mlir-jit"} <= found.keys()
    assert all(device.description for device in found.values())
    assert open_device("llvm-cpu") is open_device("CPU") is found["cpu"]


def test_vmvx_runs_a_model():
    assert_like_eager(torch.nn.Linear(3, 2).requires_grad_(False), torch.randn(4, 3), device="vmvx")


@pytest.mark.parametrize(
    ("listed", "chosen"), [("", "cpu"), ("dylib", "cpu"), ("cuda, vmvx,cpu", "vmvx")]
)
def test_the_default_is_the_first_that_works(listed, chosen, monkeypatch):
    monkeypatch.setenv("IREE_DEFAULT_DRIVER", listed)
    assert open_device().name == chosen


def test_if_none_works_each_reason_is_given(monkeypatch):
    monkeypatch.setenv("IREE_DEFAULT_DRIVER", "vulcan,vulkan:15")
    with pytest.raises(DeviceError, match=r"(?s)Did you mean 'vulkan'.*Vulkan lists \d+ devices"):
        open_device()


def test_without_a_vulkan_loader_the_cpu_works_and_is_not_passed_off_as_vulkan(tmp_path):
    (tmp_path / "libvulkan.so.1").write_text("not a library")
    broken = {
        "IREE_PY_RUNTIME_FLAGS": f"--vulkan_libvulkan_search_path={tmp_path}",
        "VK_DRIVER_FILES": str(tmp_path / "none.json"),
        "IREE_DEFAULT_DRIVER": "vulkan,cpu",
    }
    command = [sys.executable, "-c", WITHOUT_VULKAN]
    printed = subprocess.check_output(command, env=os.environ | broken, text=True).splitlines()
    assert "cpu" in printed[0] and "vulkan" not in printed[0]
    assert "cannot be opened" in printed[1] and "mesa-lavapipe" in printed[1]
    assert printed[2] == "cpu"
