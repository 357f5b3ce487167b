"""Architectures of many families, in small sizes, through torch.compile."""

import warnings

import pytest
import torch
import transformers
from architectures import tensors_in
from oracle import assert_close
from torchvision import models

import explorer

SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 99}
SIZES["intermediate_size"] = 48
SEQ2SEQ = {"d_model": 32, "vocab_size": 99, "pad_token_id": 0}
for side in ("encoder", "decoder"):
    SEQ2SEQ |= {f"{side}_layers": 1, f"{side}_attention_heads": 4, f"{side}_ffn_dim": 48}


def from_config(kind, inputs=None, **settings):
    def make():
        model = transformers.AutoModel.from_config(
            transformers.AutoConfig.for_model(kind, **settings)
        )
        return model, inputs() if inputs else {"input_ids": torch.randint(3, 99, (2, 7))}

    return make


def image(make):
    return lambda: (make(), {"x": torch.randn(1, 3, 32, 32)})


def speech():
    return {"input_features": torch.randn(1, 8, 20), "decoder_input_ids": torch.tensor([[1, 2]])}


FAMILIES = {
    "albert": from_config("albert", **SIZES, embedding_size=16),
    "bart": from_config("bart", **SEQ2SEQ),
    "bloom": from_config("bloom", hidden_size=32, n_layer=2, n_head=4, vocab_size=99),
    "deberta": from_config("deberta-v2", **SIZES, relative_attention=True, pos_att_type="c2p|p2c"),
    "fnet": from_config("fnet", **SIZES),
    "gemma2": from_config("gemma2", **SIZES, num_key_value_heads=2, head_dim=8, sliding_window=4),
    "mamba": from_config("mamba", hidden_size=16, num_hidden_layers=1, state_size=4, vocab_size=99),
    "whisper": from_config("whisper", speech, **SEQ2SEQ, num_mel_bins=8, max_source_positions=10),
    "wav2vec2": from_config(
        "wav2vec2",
        lambda: {"input_values": torch.randn(1, 200)},
        **SIZES,
        conv_dim=(16, 16),
        conv_stride=(5, 2),
        conv_kernel=(10, 3),
        num_conv_pos_embeddings=8,
    ),
    "segformer": from_config(
        "segformer",
        lambda: {"pixel_values": torch.randn(1, 3, 32, 32)},
        num_encoder_blocks=2,
        depths=[1, 1],
        hidden_sizes=[8, 16],
    ),
    "convnext": image(
        lambda: models.ConvNeXt(
            [models.convnext.CNBlockConfig(8, 16, 1), models.convnext.CNBlockConfig(16, None, 1)],
            layer_scale=1.0,
        )
    ),
    "shufflenet": image(lambda: models.ShuffleNetV2([2, 2, 2], [8, 16, 24, 32, 40])),
    "swin": image(lambda: models.SwinTransformer([2, 2], 16, [2, 1], [2, 4], [4, 4])),
    "squeezenet": image(models.squeezenet1_1),
}
ON_THE_HOST = {"fnet"}  # for its FFT


@pytest.mark.parametrize("name", FAMILIES)
@torch.no_grad()
@pytest.mark.long_cases(but="albert|squeezenet")
def test_a_family_agrees_with_eager(name):
    model, kwargs = FAMILIES[name]()
    expected = model.eval()(**kwargs)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", explorer.FallbackWarning)
        actual = torch.compile(model, backend="explorer")(**kwargs)
    assert_close(tensors_in(actual), tensors_in(expected), atol=1e-4, rtol=1e-4)
    metrics = explorer.dynamo.metrics()
    assert metrics.executions and bool(metrics.fallbacks) == (name in ON_THE_HOST), metrics
