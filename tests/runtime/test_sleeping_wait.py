"""The wait that replaces lavapipe's sleeps where the driver's own would spin."""

import ctypes

import iree.runtime as iree
import psutil
import pytest

from explorer.runtime.devices import open_device
from explorer.runtime.drivers import prebuilt, sleeping_wait, subnormals

SOURCE = sleeping_wait.SOURCE.read_text("utf-8")
SUCCESS, TIMEOUT, DEVICE_LOST, FOREVER, NAP = 0, 2, -4, 2**64 - 1, 250_000


class WaitInfo(ctypes.Structure):
    _fields_ = (
        *(("type", ctypes.c_int), ("next", ctypes.c_void_p), ("flags", ctypes.c_int)),
        *(("count", ctypes.c_int), ("semaphores", ctypes.c_void_p), ("values", ctypes.c_void_p)),
    )


Wait = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.POINTER(WaitInfo), ctypes.c_uint64)


@pytest.mark.parametrize(
    ("is_any", "timeout", "answers", "asked"),
    [
        (False, 9, [TIMEOUT], [(2, 9)]),
        (True, FOREVER, [SUCCESS], [(2, 0)]),
        (True, FOREVER, [TIMEOUT, TIMEOUT, DEVICE_LOST], [(2, 0), (1, NAP), (2, 0)]),
        (True, NAP + 7, [TIMEOUT] * 5, [(2, 0), (1, NAP), (2, 0), (1, 7), (2, 0)]),
    ],
)
def test_a_wait_for_any_semaphore_sleeps_between_polls(is_any, timeout, answers, asked):
    config, calls = iree.Config("local-sync"), []
    module = iree.VmModule.copy_buffer(config.vm_instance, prebuilt.binary("sleeping_wait", SOURCE))
    native = iree.load_vm_module(module, config)

    @Wait
    def drivers(device, info, timeout):
        calls.append((device, info[0].semaphores, info[0].count, timeout))
        return answers[len(calls) - 1]

    ours = Wait(native.install(ctypes.cast(drivers, ctypes.c_void_p).value))
    assert ours(5, WaitInfo(flags=is_any, count=2, semaphores=8), timeout) == answers[-1]
    assert calls == [(5, 8, *each) for each in asked]


def test_a_software_driver_is_opened_through_our_loader():
    device = open_device("vulkan")
    files = [x.path for x in psutil.Process(device.session.process.pid).memory_maps()]
    assert any(x.endswith("/libvulkan.so.1") for x in files) == device.target.gpu.is_software


def test_the_shipped_binaries_are_of_todays_sources():
    sources = {"sleeping_wait": SOURCE, "subnormals": subnormals.SOURCE}
    shipped = {prebuilt.path_of(*each) for each in sources.items()}
    assert shipped == set(next(iter(shipped)).parent.glob("*.vmfb"))
