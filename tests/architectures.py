"""Small configurations of well-known models: a name gives (model, keyword arguments)."""

import torch
import torchvision
import transformers
from torch import nn

from explorer.recording.structure import flatten

_TEXT = {"vocab_size": 99, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}


def tensors_in(result):
    found = []
    flatten(result, torch.is_tensor, found)
    return found


def _image(model, size=32):
    """Fresh batch norms are the identity, which would hide mistakes in them."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        model.train()(torch.randn(8, 3, size, size))
    return model.eval(), {"x": torch.randn(1, 3, size, size)}


def _text(model):
    mask = torch.tensor([[1] * 7, [1] * 5 + [0] * 2])
    return model.eval(), {"input_ids": torch.randint(99, (2, 7)), "attention_mask": mask}


def _vit():
    config = transformers.ViTConfig(**_TEXT, intermediate_size=64, image_size=16, patch_size=4)
    return transformers.ViTModel(config).eval(), {"pixel_values": torch.randn(2, 3, 16, 16)}


ARCHITECTURES = {
    "resnet18": lambda: _image(torchvision.models.resnet18(), 64),
    "mobilenet_v3": lambda: _image(torchvision.models.mobilenet_v3_small(num_classes=10), 64),
    "bert": lambda: _text(
        transformers.BertModel(transformers.BertConfig(**_TEXT, intermediate_size=64))
    ),
    "gpt2": lambda: _text(transformers.GPT2LMHeadModel(transformers.GPT2Config(**_TEXT))),
    "llama": lambda: _text(
        transformers.LlamaForCausalLM(
            transformers.LlamaConfig(**_TEXT, intermediate_size=64, num_key_value_heads=2)
        )
    ),
    "vit": _vit,
    "lstm": lambda: (nn.LSTM(6, 8, 2, bidirectional=True).eval(), {"input": torch.randn(3, 2, 6)}),
}
