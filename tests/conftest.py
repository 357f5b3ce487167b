import os
import re
import signal
import sys
from pathlib import Path

import pytest
import torch
from oracle import watch_inputs

from explorer import lazy
from explorer.compiler import process
from explorer.compiler.iree import driver
from explorer.lazy.recorder import DeviceRecorder

watch_inputs()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        for mark in item.iter_markers("long_cases"):
            if _is_long(item.callspec.id, *mark.args, **mark.kwargs):
                item.add_marker("long")


def _is_long(case, pattern="", but=None):
    return re.search(pattern, case) and not (but and re.search(but, case))


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Each run starts with an empty compile cache, unless EXPLORER_CACHE names one to reuse."""
    torch.set_num_threads(1)
    os.environ["PATH"] += os.pathsep + os.path.dirname(sys.executable)  # for IREE's tools
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    os.environ.setdefault("EXPLORER_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", "vulkan"])
def device(request):
    return request.param


@pytest.fixture
def torchao(monkeypatch):
    """It is installed apart, since it makes transformers noisy and slow to import."""
    monkeypatch.syspath_prepend(Path(sys.prefix, "apart"))
    import torchao.quantization

    return torchao


@pytest.fixture
def lazy_cpu(monkeypatch):
    """With a recorder of its own: work that another test left pending would join its first step."""
    monkeypatch.setattr("explorer.lazy.backend._recorder", DeviceRecorder())
    lazy.initialize("cpu")
    yield
    lazy.shutdown()


@pytest.fixture
def compiler(monkeypatch, tmp_path):
    """Puts a shell script in front of the real compiler. It finds the MLIR in $input."""

    def install(script):
        wrapper = tmp_path / "iree-compile"
        real = process.tool("iree-compile")
        wrapper.write_text(f'#!/bin/sh\ninput=$(cat)\n{script}\nprintf %s "$input" | {real} "$@"\n')
        wrapper.chmod(0o755)
        monkeypatch.setattr(
            driver, "command", lambda job: [str(wrapper), "-", *driver.flags_of(job)]
        )
        monkeypatch.setenv("EXPLORER_CACHE", str(tmp_path / "cache"))

    return install
