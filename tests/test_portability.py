"""The main path with what Windows lacks taken away, and with no Vulkan."""

import os
import subprocess
import sys
from unittest import mock

import pytest
import torch

import explorer
from explorer.runtime.drivers import other_gpus
from explorer.runtime.drivers.remote import RemoteSession
from explorer.target import cpu

SCRIPT = """
import os, signal, subprocess, sys
import anywidget, filelock, platformdirs, psutil, torch, torch._dynamo  # they ask what system it is

for name in "killpg getuid geteuid getgid chown fork register_at_fork O_DIRECTORY setsid".split():
    delattr(os, name)
for name in "SIGSTOP SIGCONT SIGBUS SIGTRAP SIGHUP".split():
    delattr(signal, name)
sys.modules.update(dict.fromkeys(["fcntl", "resource", "pwd", "termios"]))
start = subprocess.Popen.__init__
def start_as_on_windows(self, command, **options):
    assert not {"process_group", "pass_fds", "preexec_fn"} & set(options)
    assert command[0] != "/bin/sh"
    start(self, command, **options)
subprocess.Popen.__init__ = start_as_on_windows

import explorer
from explorer import processes
model, x = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.ReLU()), torch.randn(2, 4)
computation = explorer.trace(model, x)
for _ in range(2):
    computation.draw().save("model.svg")
    computation.compile("cpu").save("saved")
torch.testing.assert_close(explorer.load("saved")(x), model(x))
assert computation.compile("mlir-jit").verify(x)
assert [device.name for device in explorer.devices()] == ["cpu", "vmvx", "mlir-jit"]
assert "spirv.func" in str(computation.lower("vulkan").stages["spirv"])
view = explorer.explore(model, x)
view.run()
assert view._runs["runs"][0]["agreement"]["ok"]

before = set(psutil.Process().children(recursive=True))
family = "import subprocess; subprocess.run(['sleep', '600'])"
try:
    processes.run([sys.executable, "-c", family], b"", 1)
except TimeoutError:
    assert set(psutil.Process().children(recursive=True)) <= before
    print("done")
"""


def test_the_main_path_needs_no_unix_call_no_vulkan_and_no_utf8_locale(tmp_path):
    settings = {"VK_LOADER_DRIVERS_DISABLE": "*", "LC_ALL": "C", "PYTHONCOERCECLOCALE": "0"}
    environment = os.environ | settings | {"PYTHONUTF8": "0", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-c", SCRIPT]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.stdout == "done\n", done.stderr


def test_a_crash_on_windows_is_known_as_one():
    assert explorer.processes.ChildFailed("", 0xC0000005).crash == "SIGSEGV"


@pytest.mark.parametrize("is_right", [True, False])
def test_another_gpu_is_offered_only_if_it_passes_the_self_test(is_right, monkeypatch):
    """IREE's synchronous CPU driver stands in for it, in a child process as a GPU's is."""

    class Driver(RemoteSession):
        def __init__(self, address, environment):
            super().__init__(("local-sync",), environment)

        def download(self, view, dtype):
            values = super().download(view, dtype)
            return values if is_right and dtype != "f2" else values * 0

    monkeypatch.setattr(other_gpus, "RemoteSession", Driver)
    monkeypatch.setattr(other_gpus.iree, "query_available_drivers", lambda: ["cpu"])
    found = other_gpus.opened.__wrapped__(cpu.TARGET)
    if is_right:
        found[2].close()
        assert cpu.TARGET.dtypes - found[0].dtypes == {torch.float16}
    else:
        assert "gets a wrong result" in found


def test_a_gpu_of_a_model_that_iree_does_not_know_is_left_out(monkeypatch):
    monkeypatch.setattr(other_gpus, "RemoteSession", lambda *_: mock.Mock())
    monkeypatch.setattr(other_gpus.iree, "query_available_drivers", lambda: ["hip"])
    monkeypatch.setitem(other_gpus._MODELS, "hip", ["--iree-rocm-target=gfx1030"])
    monkeypatch.setattr(other_gpus, "opened", other_gpus.opened.__wrapped__)
    assert "hip" not in [device.name for device in explorer.devices()]
    with pytest.raises(explorer.DeviceError, match="none of gfx1030"):
        explorer.trace(torch.sin, torch.ones(1)).compile("hip")
