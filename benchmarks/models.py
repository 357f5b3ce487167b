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


def small_cnn() -> Subject:
    features = [
        layer
        for channels in ((1, 32), (32, 64))
        for layer in (nn.Conv2d(*channels, 3), nn.ReLU(), nn.MaxPool2d(2))
    ]
    head = nn.Flatten(), nn.Linear(1600, 128), nn.ReLU(), nn.Linear(128, 10)
    return nn.Sequential(*features, *head), lambda: torch.randn(64, 1, 28, 28)


MODELS = {"MLP": mlp, "ResNet-18": resnet18, "MiniLM": minilm, "small CNN": small_cnn}
