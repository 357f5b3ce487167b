"""The models that the benchmarks measure. Each function gives a model and a maker of inputs."""

from collections.abc import Callable

import torch
from torch import nn

Subject = tuple[nn.Module, Callable[[], torch.Tensor]]


def mlp() -> Subject:
    layers = nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)
    return nn.Sequential(*layers).eval(), lambda: torch.randn(32, 784)


def resnet18() -> Subject:
    import torchvision

    return torchvision.models.resnet18().eval(), lambda: torch.randn(1, 3, 224, 224)


class _Encoder(nn.Module):
    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.inner(ids).last_hidden_state


def minilm() -> Subject:
    import transformers

    transformers.logging.disable_progress_bar()
    model = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    return _Encoder(model).eval(), lambda: torch.randint(1000, 20000, (1, 128))


def mobilenet_v2() -> Subject:
    return _vision("mobilenet_v2")


def regnet() -> Subject:
    return _vision("regnet_x_400mf")


def mnasnet() -> Subject:
    return _vision("mnasnet1_0")


def _vision(name: str) -> Subject:
    """Its batch norms have seen some data, without which a deep model's results are all zero."""
    import torchvision

    model = torchvision.models.get_model(name)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1
    model(torch.randn(4, 3, 224, 224))
    return model.eval(), lambda: torch.randn(1, 3, 224, 224)


class Logits(nn.Module):
    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.inner(ids, use_cache=False).logits


def llama() -> Subject:
    """Four layers of SmolLM-135M's size, with random weights, on one token."""
    import transformers

    config = transformers.LlamaConfig(
        num_hidden_layers=4,
        hidden_size=576,
        intermediate_size=1536,
        num_attention_heads=9,
        num_key_value_heads=3,
        vocab_size=8192,
    )
    return Logits(transformers.LlamaForCausalLM(config)).eval(), lambda: torch.randint(8192, (1, 1))


class _Outputs(nn.Module):
    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.inner(x)[0]


def lstm() -> Subject:
    return _Outputs(nn.LSTM(128, 256)).eval(), lambda: torch.randn(32, 8, 128)


def convnext() -> Subject:
    return _vision("convnext_tiny")


def efficientnet() -> Subject:
    return _vision("efficientnet_b0")


def distilgpt2() -> Subject:
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained("distilgpt2")
    return Logits(model).eval(), lambda: torch.randint(1000, 20000, (1, 64))


def small_cnn() -> Subject:
    features = [
        layer
        for channels in ((1, 32), (32, 64))
        for layer in (nn.Conv2d(*channels, 3), nn.ReLU(), nn.MaxPool2d(2))
    ]
    head = nn.Flatten(), nn.Linear(1600, 128), nn.ReLU(), nn.Linear(128, 10)
    return nn.Sequential(*features, *head), lambda: torch.randn(64, 1, 28, 28)


MODELS = {"MLP": mlp, "ResNet-18": resnet18, "MiniLM": minilm, "small CNN": small_cnn}
