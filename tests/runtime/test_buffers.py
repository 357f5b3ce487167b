import gc
import threading

import pytest
import torch

import explorer
from explorer.runtime.buffers import _ELEMENTS, Buffer
from explorer.runtime.devices import open_device


def test_the_cpu_works_on_the_hosts_own_memory_and_vulkan_on_a_copy():
    x = torch.arange(6.0)
    for name, is_shared in (("cpu", True), ("vulkan", False)):
        device = open_device(name)
        back = Buffer.on_device(device, Buffer(x).on(device), x.dtype)
        assert back.copy().data_ptr() != x.data_ptr()
        assert (back.to_host().data_ptr() == x.data_ptr()) == is_shared


@pytest.mark.parametrize("dtype", _ELEMENTS, ids=str)
@pytest.mark.parametrize("part", [slice(None), slice(1, None), slice(0), 0], ids=str)
def test_values_come_back_whatever_their_type_and_alignment(dtype, part):
    x, device = torch.arange(6).to(dtype)[part], open_device("cpu")
    expected, view = x.clone(), Buffer(x).on(device)
    del x
    gc.collect(0)
    torch.testing.assert_close(Buffer.on_device(device, view, dtype).copy(), expected)


def test_read_only_memory_is_copied():
    x, device = torch.arange(6.0), open_device("cpu")
    view = device.session.hal.from_dlpack_capsule(torch.to_dlpack(x), memory_access=1)
    assert torch.equal(Buffer.on_device(device, view, x.dtype).to_host(), x)


def test_a_result_that_is_the_input_is_the_callers_own():
    x = torch.ones(4)
    explorer.trace(lambda x: x * 1, x).compile("cpu")(x).resize_(8).zero_()
    assert x.all()


def test_threads_drop_their_inputs_as_soon_as_a_call_returns():
    program = explorer.trace(lambda x: x @ x, torch.ones(64, 64)).compile("cpu")
    found = {}

    def work(n):
        found[n] = {program(torch.full((64, 64), n)).mean().item() for _ in range(300)}

    threads = [threading.Thread(target=work, args=(n,)) for n in (1.0, 2.0, 3.0)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert found == {n: {64 * n * n} for n in (1.0, 2.0, 3.0)}


def test_a_repeated_call_reuses_freed_memory_and_a_call_of_another_size_releases_it():
    x = torch.ones(2**20)
    program = explorer.trace(torch.exp, explorer.dynamic(x, 0)).compile("cpu")
    allocator = program.device.session.hal.allocator

    def bytes_so_far(how):
        return sum(n for name, n in allocator.statistics.items() if name.endswith(how))

    program(x)
    allocated = bytes_so_far("allocated")
    program(x)
    assert bytes_so_far("allocated") == allocated > 0
    freed = bytes_so_far("freed")
    program(x[:8])
    assert bytes_so_far("freed") >= freed + x.nbytes
