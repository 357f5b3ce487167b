"""A model goes as deep here as Python's stack lets it go in eager."""

import sys

import pytest
import torch
from oracle import assert_close
from torch import nn

import explorer


class Direct(nn.Module):
    """It takes one frame for each level, where a call of the module takes three."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner.forward(x)


def deepest(wrap, x):
    model = nn.Linear(4, 4)
    while True:
        deeper = wrap(wrap(wrap(model)))
        try:
            deeper(x)
        except RecursionError:
            return model
        model = deeper


@pytest.mark.parametrize("wrap", [nn.Sequential, Direct])
@pytest.mark.long_cases("Direct")
def test_the_deepest_model_is_traced_compiled_verified_and_drawn(wrap):
    x, limit = torch.randn(4), sys.getrecursionlimit()
    model = deepest(wrap, x)
    computation = explorer.trace(model, x)
    program = computation.compile("cpu")
    assert_close(program(x), model(x))
    assert "matches" in repr(program.verify(x))
    assert "aten.addmm" in computation.to_string() and "addmm" in computation.debug_string()
    assert computation.draw().nodes and program.draw(overlay="fusion").nodes
    assert sys.getrecursionlimit() == limit


@pytest.mark.parametrize("wrap", [nn.Sequential, Direct])
@pytest.mark.long_cases("Direct")
def test_the_deepest_model_runs_on_the_lazy_device(wrap, request):
    x = torch.randn(4)
    model = deepest(wrap, x)
    expected = model(x)
    request.getfixturevalue("lazy_cpu")
    assert_close(model.to("lazy")(x.to("lazy")).cpu(), expected)
