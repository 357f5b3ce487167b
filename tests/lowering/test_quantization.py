import copy

import pytest
import torch
import torch.ao.quantization.fx._decomposed  # registers quantized_decomposed
from oracle import assert_close, assert_like_eager
from torch import nn

import explorer

DECOMPOSED = torch.ops.quantized_decomposed


def bytes_(*shape):
    return torch.randint(-128, 128, shape, dtype=torch.int8)


def mlp():
    return nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 16)).eval()


def test_integer_products(device):
    def products(a, b, x, w, scales):
        return torch._int_mm(a, b), torch._weight_int8pack_mm(x, w, scales)

    tensors = bytes_(19, 40), bytes_(40, 24), torch.randn(3, 32), bytes_(8, 32), torch.rand(8)
    assert_like_eager(products, *tensors, device=device, atol=1e-3, rtol=1e-5)


def test_quantizing_rounds_and_clamps_as_eager_does(device):
    def quantized(x, scales, zeros):
        whole = DECOMPOSED.quantize_per_tensor(x, 0.25, 3, -128, 127, torch.int8)
        rows = DECOMPOSED.quantize_per_channel(x, scales, zeros, 0, 0, 255, torch.uint8)
        return (
            whole,
            rows,
            DECOMPOSED.dequantize_per_tensor(whole, 0.25, 3, -128, 127, torch.int8),
            DECOMPOSED.dequantize_per_channel(rows, scales, zeros, 0, 0, 255, torch.uint8),
            torch.fake_quantize_per_tensor_affine(x, 0.25, 3, -8, 7),
            torch.fake_quantize_per_tensor_affine(x, scales[0], zeros[0].int(), 0, 255),
            torch.fake_quantize_per_channel_affine(x, scales, zeros.int(), 0, 0, 255),
        )

    ties = torch.arange(-40, 40) * 0.125
    x = torch.stack([ties, ties * 30, torch.randn(80)])
    assert_like_eager(
        quantized, x, torch.tensor([0.25, 0.5, 0.01]), torch.tensor([7, 128, 0]), device=device
    )


def test_fake_quantizing_passes_gradients_only_inside_its_range():
    def step(x):
        return torch.autograd.grad(torch.fake_quantize_per_tensor_affine(x, 0.5, 0, -2, 2).sum(), x)

    x = torch.linspace(-3, 3, 13).requires_grad_()
    assert_close(explorer.trace(step, x).compile("cpu", strict=True)(x), step(x))


@pytest.mark.parametrize(
    "recipe", ["Int8WeightOnlyConfig", "Int8DynamicActivationInt8WeightConfig"]
)
@pytest.mark.long_cases("Int8Dynamic")
def test_a_torchao_model_compiles_whole_and_is_compared_layer_by_layer(torchao, recipe):
    model, x = mlp(), torch.randn(20, 64)
    torchao.quantization.quantize_(
        small := copy.deepcopy(model), getattr(torchao.quantization, recipe)()
    )
    program = explorer.trace(small, x).compile("cpu", strict=True)
    assert len(program.plan.compiled) == 1
    assert_close(program(x), small(x), atol=1e-4, rtol=1e-4)
    compared = program.compare(explorer.trace(model, x).compile("cpu"), x)
    errors = {layer.module: layer.relative_error for layer in compared.by_module()}
    assert 1e-4 < errors["0"] < 0.05 and 1e-4 < errors["2"] < 0.05
    assert "Relative error" in program.draw(overlay=compared).to_svg()


def test_bf16_and_autocast_are_compared_with_f32():
    model, x = mlp(), torch.randn(2, 64)
    exact = explorer.trace(model, x).compile("cpu")
    with torch.autocast("cpu"):
        mixed = explorer.trace(model, x)
    for computation in (explorer.trace(copy.deepcopy(model).bfloat16(), x.bfloat16()), mixed):
        layers = exact.compare(computation.compile("cpu"), x).by_module()
        assert {x.module for x in layers if 1e-4 < x.relative_error < 0.05} >= {"0", "2"}


@pytest.mark.filterwarnings("ignore")
def test_quantize_dynamic_is_refused_with_the_remedy():
    with pytest.raises(explorer.ExplorerError, match="torchao"):
        explorer.trace(torch.ao.quantization.quantize_dynamic(mlp()), torch.ones(2, 64))
