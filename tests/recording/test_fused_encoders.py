import pytest
import torch
from oracle import assert_close, assert_like_eager
from torch import nn

import explorer


def encoder(**options):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    model = nn.TransformerEncoder(layer, 1, nn.LayerNorm(16), **options).eval()
    model.norm.bias.data.normal_()
    return model


@pytest.mark.parametrize("has_grad", [False, True])
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("norm_first", [False, True])
def test_under_autocast_each_module_gives_the_dtype_of_eager(has_grad, batch_first, norm_first):
    options = {"batch_first": batch_first, "norm_first": norm_first}
    layer, x = nn.TransformerEncoderLayer(16, 2, 32, **options).eval(), torch.randn(2, 5, 16)

    def model(x):
        with torch.set_grad_enabled(has_grad), torch.autocast("cpu"):
            return layer(x), *layer.self_attn(x, x, x)

    computation = explorer.trace(model, x)
    assert [value.type.dtype for value in computation.graph.outputs] == [y.dtype for y in model(x)]
    assert any(path.endswith("linear1") for path in computation.graph.module_paths())


def test_under_autocast_an_lstm_gives_the_narrow_dtype():
    """Eager does too, but only a processor with bf16 instructions can run it."""
    with torch.autocast("cpu"):
        outputs = explorer.trace(nn.LSTM(16, 8), torch.randn(3, 2, 16)).graph.outputs
    assert [value.type.dtype for value in outputs] == [torch.bfloat16] * 3


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("is_nested", [True, pytest.param(False, marks=pytest.mark.long)])
@torch.no_grad()
def test_one_program_serves_every_padding_mask_with_the_zeros_of_eager(is_nested):
    model, places = encoder(enable_nested_tensor=is_nested), torch.arange(5)
    masks = [places >= torch.tensor([[5], [2]]), places > torch.tensor([[0], [3]])]
    masks.append(places == torch.tensor([[1], [4]]))  # not all at the ends, so eager zeroes nothing
    x = torch.randn(2, 5, 16)
    program = explorer.trace(model, x, src_key_padding_mask=masks[0]).compile(strict=True)
    for mask in masks:
        x = torch.randn(2, 5, 16)
        assert_close(program(x, src_key_padding_mask=mask), model(x, src_key_padding_mask=mask))


@torch.no_grad()
def test_the_result_of_attention_can_be_viewed_as_in_eager():
    attention = nn.MultiheadAttention(8, 2, batch_first=True).eval()
    assert_like_eager(lambda x: attention(x, x, x)[0].view(6, 8), torch.randn(2, 3, 8))


def test_pytorch_is_left_as_it_was():
    def patched():
        return nn.TransformerEncoder.forward, torch.overrides.has_torch_function

    before = patched()
    explorer.trace(encoder(), torch.randn(2, 5, 16))
    assert patched() == before
