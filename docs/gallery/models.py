"""The gallery's models. Each function returns a model and its inputs."""

import torch
from torch import nn


class DoubleConv(nn.Sequential):
    def __init__(self, before: int, after: int) -> None:
        super().__init__(
            nn.Conv2d(before, after, 3, padding=1, bias=False),
            nn.BatchNorm2d(after),
            nn.ReLU(),
            nn.Conv2d(after, after, 3, padding=1, bias=False),
            nn.BatchNorm2d(after),
            nn.ReLU(),
        )


class Down(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.pool, self.conv = nn.MaxPool2d(2), DoubleConv(channels, 2 * channels)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.conv(self.pool(x))


class Up(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.up = nn.ConvTranspose2d(2 * channels, channels, 2, stride=2)
        self.conv = DoubleConv(2 * channels, channels)

    def forward(self, x: torch.Tensor, skip: torch.Tensor) -> torch.Tensor:
        return self.conv(torch.cat([skip, self.up(x)], dim=1))


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        widths = [64, 128, 256, 512]
        self.stem = DoubleConv(3, 64)
        self.down = nn.ModuleList(Down(width) for width in widths)
        self.up = nn.ModuleList(Up(width) for width in reversed(widths))
        self.head = nn.Conv2d(64, 2, 1)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        x, skips = self.stem(image), []
        for down in self.down:
            skips.append(x)
            x = down(x)
        for up in self.up:
            x = up(x, skips.pop())
        return self.head(x)


class Tagger(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(10_000, 128)
        self.lstm = nn.LSTM(128, 256, num_layers=2, batch_first=True)
        self.tags = nn.Linear(256, 17)

    def forward(self, words: torch.Tensor) -> torch.Tensor:
        return self.tags(self.lstm(self.embed(words))[0]).log_softmax(-1)


class MLP(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.fc1, self.fc2, self.fc3 = nn.Linear(784, 256), nn.Linear(256, 64), nn.Linear(64, 10)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.fc3(self.fc2(self.fc1(x).relu()).relu())


def vision(name: str, size: int = 224, **settings: object) -> tuple:
    import torchvision

    with torch.device("meta"):
        return torchvision.models.get_model(name, **settings).eval(), torch.empty(1, 3, size, size)


def language(name: str, **settings: object) -> tuple:
    import transformers

    architecture = getattr(transformers, name)
    with torch.device("meta"):
        model = architecture(architecture.config_class(use_cache=False, **settings))
        return model.eval(), torch.zeros(1, 128, dtype=torch.long)


def mixtral() -> tuple:
    model, ids = language("MixtralForCausalLM")
    return model.bfloat16(), ids


def t5() -> tuple:
    model, ids = language("T5ForConditionalGeneration")
    return model, ids, None, ids[:, :32]


def clip() -> tuple:
    import transformers

    with torch.device("meta"):
        model = transformers.CLIPModel(transformers.CLIPConfig()).eval()
        return model, torch.zeros(8, 77, dtype=torch.long), torch.empty(8, 3, 224, 224)


def decode_step() -> tuple:
    """One token of GPT-2, after 127 that are in its cache."""
    import transformers

    model, ids = language("GPT2LMHeadModel")
    cache = transformers.DynamicCache()
    for layer in range(12):
        cache.update(*torch.empty(2, 1, 12, 127, 64, device="meta"), layer)

    def step(token: torch.Tensor, cache: transformers.Cache) -> dict[str, torch.Tensor]:
        return {"logits": model(token, past_key_values=cache, use_cache=True).logits}

    return step, ids[:, :1], cache


def unet() -> tuple:
    with torch.device("meta"):
        return UNet().eval(), torch.empty(1, 3, 256, 256)


def lstm() -> tuple:
    return Tagger().eval(), torch.zeros(1, 20, dtype=torch.long)


def training_step() -> tuple:
    model = MLP()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step(x: torch.Tensor, y: torch.Tensor) -> dict[str, torch.Tensor]:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        return {"loss": loss}

    return step, torch.randn(32, 784), torch.zeros(32, dtype=torch.long)


MODELS = {
    "resnet18": lambda: vision("resnet18"),
    "resnet50": lambda: vision("resnet50"),
    "mixtral": mixtral,
    "clip": clip,
    "decode": decode_step,
    "gpt2": lambda: language("GPT2LMHeadModel"),
    "unet": unet,
    "training": training_step,
    "vit": lambda: vision("vit_b_16"),
    "bert": lambda: language("BertModel"),
    "llama": lambda: language("LlamaForCausalLM"),
    "t5": t5,
    "densenet": lambda: vision("densenet121"),
    "mobilenet": lambda: vision("mobilenet_v2"),
    "inception": lambda: vision("inception_v3", 299, init_weights=False),
    "lstm": lstm,
    "mlp": lambda: (
        nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64), nn.Tanh()),
        torch.randn(8, 64),
    ),
}
