"""What a call replaces is freed at once, with no garbage collection."""

import gc
import types
import weakref

import torch

import explorer


def test_a_cache_that_has_grown_lets_go_of_its_old_tensor():
    def step(x, cache):
        cache.keys = torch.cat([cache.keys, x])
        return cache.keys.sum()

    x, cache = torch.ones(1), types.SimpleNamespace(keys=torch.ones(3))
    program = explorer.trace(step, x, explorer.dynamic(cache, 0)).compile("cpu")
    program(x, cache)
    gc.disable()
    try:
        old = weakref.ref(cache.keys)
        assert program(x, cache) == 5 and old() is None
    finally:
        gc.enable()
