"""`cost`: what a call will need, from the compiled code alone."""

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import explorer


def meta(*shape):
    return torch.empty(shape, device="meta")


@pytest.fixture(scope="module")
def huge():
    """Its weights take 34 GB."""
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(2**16, 2**16), nn.Softmax(-1), nn.Linear(2**16, 2**16))
    return model, explorer.trace(model, explorer.dynamic(meta(8, 2**16), B=0)).lower("cpu")


def test_a_dynamic_model_on_meta_is_counted_at_the_given_size(huge):
    model, lowered = huge
    x = meta(300, 2**16)
    with FlopCounterMode(display=False) as counter:
        model(x)
    cost = lowered.cost(x)
    assert cost.sizes == {"B": 300} and lowered.cost().sizes == {"B": 8}
    assert sum(x.matmul_flops for x in cost.dispatches) == counter.get_total_flops() < cost.flops
    assert cost.memory.weights == sum(p.nbytes for p in model.parameters()) < cost.bytes
    assert cost.memory.inputs == x.nbytes <= min(cost.memory.results, cost.memory.temporaries)
    assert cost.peak_bytes == sum(cost.memory) == lowered.cost().at(B=300).peak_bytes
    assert "?" not in repr(cost) + repr(cost.dispatches) and ".cost(" in repr(lowered.dispatches)


@pytest.mark.parametrize("target", ["cpu", "vulkan", "mlir-jit"])
@pytest.mark.long_cases("vulkan")
def test_a_dynamic_program_costs_what_the_static_one_does(target):
    def function(x):
        return (x.exp() * 2).sum(1)

    x = torch.ones(48, 32)
    static = explorer.trace(function, x).lower(target).cost(x)
    dynamic = explorer.trace(function, explorer.dynamic(x[:5], 0)).lower(target).cost(x)
    assert dynamic.flops == static.flops == 3 * 48 * 32
    assert dynamic.bytes == static.bytes >= 4 * (48 * 32 + 48)


def test_the_lower_bound_takes_each_kernels_own_limit():
    x = torch.ones(256, 256)
    cost = explorer.trace(lambda x: x.exp() @ x, x).lower("cpu", optimize=False).cost()
    copying, multiplying = 2 * x.nbytes / 1e9, 2 * 256**3 / 1e10
    assert cost.min_seconds(1e10, 1e9) == pytest.approx(copying + multiplying)
    assert "at least 3.88 ms" in cost.roofline(1e10, 1e9).svg


def test_state_is_counted_apart_from_weights():
    model, x = nn.BatchNorm1d(1000), torch.ones(4, 1000)
    memory = explorer.trace(model, x).lower("cpu").cost(x).memory
    assert (memory.weights, memory.state) == (2 * 4000, 2 * (2 * 4000 + 8))


def test_what_the_data_decides_is_unknown():
    x = torch.ones(8)
    with pytest.warns(explorer.FallbackWarning):
        cost = explorer.trace(lambda x: x[x > 0].exp(), x).lower("cpu").cost(x)
    assert (cost.flops, cost.peak_bytes) == (None, None) and "is not counted" in repr(cost)


def test_memory_is_plotted_against_a_named_size(huge):
    cost = huge[1].cost()
    svg = cost.plot_memory(B=range(1000, 5000, 1000), capacity=80e9).svg
    assert "weights: 34.4 GB" in svg and "inputs: 262 MB to 1.05 GB" in svg and "80 GB" in svg
    with pytest.raises(explorer.ExplorerError, match="no dynamic size 'T'; it has B"):
        cost.at(T=4)
    with pytest.raises(explorer.GuardError, match="expected f32"):
        huge[1].cost(meta(3, 5))


def test_a_plot_holds_the_other_sizes_where_it_is_told_to():
    x = torch.ones(2, 3)
    cost = explorer.trace(torch.sin, explorer.dynamic(x, B=0, T=1)).lower().cost(x)
    held, moved = cost.plot_memory(T=[8, 99], B=4000), cost.at(B=4000).plot_memory(T=[8, 99])
    assert held.svg == moved.svg != cost.plot_memory(T=[8, 99]).svg
    with pytest.raises(explorer.ExplorerError, match="no dynamic size"):
        explorer.trace(torch.sin, x).lower().cost(x).plot_memory(T=[8, 99])
