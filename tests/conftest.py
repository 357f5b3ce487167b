import os

import pytest
import torch

from explorer import lazy


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Each run starts with an empty compile cache, unless EXPLORER_CACHE names one to reuse."""
    torch.set_num_threads(1)
    os.environ.setdefault("EXPLORER_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", "vulkan"])
def device(request):
    return request.param


@pytest.fixture
def lazy_cpu():
    lazy.initialize("cpu")
    yield
    lazy.shutdown()
