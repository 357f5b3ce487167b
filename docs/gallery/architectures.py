"""The models that the gallery finishes by hand. Each function returns a model and its inputs."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

import explorer


def from_config(name: str, **settings: object) -> nn.Module:
    import transformers

    architecture = getattr(transformers, name)
    with torch.device("meta"):
        return architecture(architecture.config_class(**settings)).eval()


def empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def whisper() -> tuple:
    model = from_config("WhisperForConditionalGeneration", use_cache=False)
    return model, empty(1, 80, 3000), None, empty(1, 32, dtype=torch.long)


def detr() -> tuple:
    import transformers

    backbone = transformers.ResNetConfig(out_features=["stage4"])
    model = from_config("DetrForObjectDetection", backbone_config=backbone, num_labels=91)
    return model, empty(1, 3, 800, 1056)


def swin() -> tuple:
    import torchvision

    with torch.device("meta"):
        return torchvision.models.swin_t().eval(), empty(1, 3, 224, 224)


def mamba() -> tuple:
    model = from_config("MambaForCausalLM", num_hidden_layers=24, use_cache=False)
    return model, empty(1, 8, dtype=torch.long)


class TimeEmbedding(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(128, width), nn.SiLU(), nn.Linear(width, width))

    def forward(self, t: Tensor) -> Tensor:
        angles = t[:, None] * torch.exp(-math.log(10_000) / 64 * torch.arange(64, device=t.device))
        return self.mlp(torch.cat([angles.sin(), angles.cos()], -1))


class ResBlock(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        self.norm1, self.conv1 = nn.GroupNorm(32, before), nn.Conv2d(before, after, 3, padding=1)
        self.norm2, self.conv2 = nn.GroupNorm(32, after), nn.Conv2d(after, after, 3, padding=1)
        self.time = nn.Linear(512, after)
        self.shortcut = nn.Conv2d(before, after, 1) if before != after else nn.Identity()

    def forward(self, x: Tensor, emb: Tensor) -> Tensor:
        h = self.conv1(functional.silu(self.norm1(x))) + self.time(emb)[:, :, None, None]
        return self.conv2(functional.silu(self.norm2(h))) + self.shortcut(x)


class DownBlock(nn.Module):
    def __init__(self, before: int, after: int, is_last: bool) -> None:
        super().__init__()
        self.blocks = nn.ModuleList([ResBlock(before, after), ResBlock(after, after)])
        self.downsample = None if is_last else nn.Conv2d(after, after, 3, stride=2, padding=1)

    def forward(self, x: Tensor, emb: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
        skips = ()
        for block in self.blocks:
            skips += (x := block(x, emb),)
        if self.downsample:
            skips += (x := self.downsample(x),)
        return x, skips


class MidBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.second = ResBlock(width, width), ResBlock(width, width)
        self.attention = nn.MultiheadAttention(width, 8, batch_first=True)

    def forward(self, x: Tensor, emb: Tensor) -> Tensor:
        x = self.first(x, emb)
        pixels = x.flatten(2).mT
        x = x + self.attention(pixels, pixels, pixels, need_weights=False)[0].mT.view(x.shape)
        return self.second(x, emb)


class UpBlock(nn.Module):
    def __init__(self, before: int, after: int, skipped: list[int], is_last: bool) -> None:
        super().__init__()
        widths = zip([before, after, after], skipped, strict=True)
        self.blocks = nn.ModuleList(ResBlock(own + skip, after) for own, skip in widths)
        self.upsample = None if is_last else nn.ConvTranspose2d(after, after, 2, stride=2)

    def forward(self, x: Tensor, skips: tuple[Tensor, ...], emb: Tensor) -> Tensor:
        for block, skip in zip(self.blocks, reversed(skips), strict=True):
            x = block(torch.cat([x, skip], 1), emb)
        return self.upsample(x) if self.upsample else x


class DiffusionUNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        widths = [(128, 128), (128, 256), (256, 384), (384, 512)]
        self.time_embedding, self.conv_in = TimeEmbedding(512), nn.Conv2d(3, 128, 3, padding=1)
        self.down = nn.ModuleList(DownBlock(a, b, b == 512) for a, b in widths)
        self.mid = MidBlock(512)
        self.up = nn.ModuleList(
            UpBlock(min(b + 128, 512), b, [b, b, a], b == 128) for a, b in reversed(widths)
        )
        self.out = nn.Sequential(nn.GroupNorm(32, 128), nn.SiLU(), nn.Conv2d(128, 3, 3, padding=1))

    def forward(self, x: Tensor, t: Tensor) -> dict[str, Tensor]:
        emb, x = self.time_embedding(t), self.conv_in(x)
        skips = (x,)
        for down in self.down:
            x, more = down(x, emb)
            skips += more
        x = self.mid(x, emb)
        for up in self.up:
            x, skips = up(x, skips[-3:], emb), skips[:-3]
        return {"noise": self.out(x)}


def diffusion() -> tuple:
    with torch.device("meta"):
        return DiffusionUNet().eval(), empty(1, 3, 64, 64), empty(1, dtype=torch.long)


class Detector(nn.Module):
    """ResNet-50, a feature pyramid and RetinaNet's head, without anchors or a choice of boxes."""

    def __init__(self) -> None:
        from torchvision.models.detection import backbone_utils, retinanet

        super().__init__()
        self.backbone = backbone_utils.resnet_fpn_backbone(backbone_name="resnet50", weights=None)
        self.head = retinanet.RetinaNetHead(256, num_anchors=9, num_classes=80)

    def forward(self, image: Tensor) -> dict[str, Tensor]:
        return self.head(list(self.backbone(image).values()))


def fpn() -> tuple:
    with torch.device("meta"):
        return Detector().eval(), empty(1, 3, 512, 512)


class LoRA(nn.Module):
    def __init__(self, base: nn.Linear, rank: int = 8, alpha: float = 16) -> None:
        super().__init__()
        self.base, self.scale = base, alpha / rank
        self.down = nn.Linear(base.in_features, rank, bias=False)
        self.up = nn.Linear(rank, base.out_features, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + self.up(self.down(x)) * self.scale


def lora() -> tuple:
    """Llama 7B, frozen, with adapters on its queries and values."""
    model = from_config("LlamaForCausalLM", use_cache=False).requires_grad_(False)
    with torch.device("meta"):
        for attention in (layer.self_attn for layer in model.model.layers):
            attention.q_proj, attention.v_proj = LoRA(attention.q_proj), LoRA(attention.v_proj)
    return model, empty(1, 128, dtype=torch.long)


class VAE(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(
            *(nn.Conv2d(1, 32, 4, 2, 1), nn.ReLU(), nn.Conv2d(32, 64, 4, 2, 1), nn.ReLU()),
            nn.Flatten(),
        )
        self.fc_mean, self.fc_log_var = nn.Linear(3136, 20), nn.Linear(3136, 20)
        self.decoder = nn.Sequential(
            *(nn.Linear(20, 3136), nn.ReLU(), nn.Unflatten(1, (64, 7, 7))),
            *(nn.ConvTranspose2d(64, 32, 4, 2, 1), nn.ReLU()),
            *(nn.ConvTranspose2d(32, 1, 4, 2, 1), nn.Sigmoid()),
        )

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        hidden = self.encoder(x)
        mean, log_var = self.fc_mean(hidden), self.fc_log_var(hidden)
        z = mean + torch.exp(0.5 * log_var) * torch.randn_like(mean)
        return {"reconstruction": self.decoder(z), "mean": mean, "log_var": log_var}


def vae() -> tuple:
    return VAE().eval(), explorer.dynamic(torch.rand(2, 1, 28, 28), B=0)


ARCHITECTURES = {x.__name__: x for x in (whisper, detr, swin, mamba, diffusion, fpn, lora, vae)}
