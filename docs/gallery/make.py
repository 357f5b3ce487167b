"""Draws every picture of the gallery, and writes its page: python docs/gallery/make.py"""

import itertools
from collections.abc import Iterator
from pathlib import Path

import torch
import torchvision
from models import MODELS

import explorer

HERE = Path(__file__).parent
TITLES = {
    "resnet50": "ResNet-50",
    "vit": "ViT-B/16",
    "gpt2": "GPT-2",
    "llama": "Llama 7B",
    "block": "One block of Llama",
    "t5": "T5",
    "unet": "U-Net",
    "mixtral": "Mixtral 8×7B",
    "clip": "CLIP",
    "decode": "A decode step of GPT-2",
    "training": "A training step of an MLP",
    "fusion": "An MLP, before and after fusion",
}
OTHERS = ("resnet18", "bert", "densenet", "mobilenet", "inception")
INTRODUCTION = """# Gallery

`python docs/gallery/make.py` draws these pictures and writes this page. Each picture is the result
of the call above it, unedited. The models are in [models.py](models.py), and the options are in
[Figures](../figures.md).

`old` is ResNet-18, and `program` is that compiled for the CPU. `plain` and `fused` are ResNet-18
and `mlp` compiled with `optimize=False`. `new` has a GELU in its stem and ten classes. The times
are those of the machine that drew the page.
"""


def picture(name: str, call: str, **variables: object) -> str:
    """Runs the very call that the page shows."""
    figure = eval(call, {"explorer": explorer, **variables})
    figure.save(HERE / f"{name}.svg")
    print(name, figure)
    return f"`{call}`\n\n![{name}]({name}.svg)\n"


def call_for(name: str, fit: str, style: str) -> str:
    styled = ', style="paper"' if style == "paper" else ""
    if name == "fusion":
        sides = f'mlp.draw({styled[2:]}), fused.draw(overlay="fusion"{styled})'
        return f'explorer.side_by_side({sides}, fit="{fit}")'
    start = 'llama.draw(focus="model.layers.0", ' if name == "block" else f"{name}.draw("
    return f'{start}fit="{fit}"{styled})'


def sections() -> Iterator[str]:
    traced = {name: explorer.trace(*make()) for name, make in MODELS.items()}
    torch.manual_seed(0)
    model, x = torchvision.models.resnet18().eval(), torch.randn(1, 3, 224, 224)
    old = explorer.trace(model, x)
    model.relu = torch.nn.GELU()
    model.fc = torch.nn.Linear(512, 10)
    variables = {
        **traced,
        "x": x,
        "fused": traced["mlp"].compile(optimize=False),
        "old": old,
        "new": explorer.trace(model, x),
        "program": old.compile(),
        "plain": old.compile(optimize=False),
    }
    for name, title in TITLES.items():
        yield f"## {title}\n"
        for fit, style in itertools.product(("slide", "column"), ("code", "paper")):
            file = f"{name}-{fit}" + "-paper" * (style == "paper")
            yield picture(file, call_for(name, fit, style), **variables)
    calls = {
        "More models": {
            "attention": 'llama.draw(focus="model.layers.0.self_attn", fit="slide")',
            **{f"{name}-slide": f'{name}.draw(fit="slide")' for name in OTHERS},
        },
        "Overlays": {
            "fusion": 'plain.draw(fit="slide", overlay="fusion")',
            "time": 'program.draw(fit="slide", overlay=program.profile(x))',
            "error": 'program.draw(fit="slide", overlay=program.verify(x))',
            "flops": 'gpt2.draw(fit="slide", overlay="flops")',
            "phase": 'training.draw(fit="slide", overlay="phase")',
            "diff": 'new.draw(fit="slide", overlay=explorer.diff(old, new))',
        },
        "Stages": {
            "linalg": 'plain.stages["linalg"].draw(fit="slide")',
            "flow": 'plain.stages["flow"].draw(fit="slide", focus="layer2")',
        },
        "Themes": {
            "dark": 'bert.draw(fit="slide", theme="dark")',
            "print": 'unet.draw(fit="slide", overlay="memory", theme="print")',
            "projector": 'resnet18.draw(fit="slide", highlight="layer3", theme="projector")',
        },
    }
    for heading, named in calls.items():
        yield f"## {heading}\n"
        for name, call in named.items():
            yield picture(name, call, **variables)


if __name__ == "__main__":
    (HERE / "README.md").write_text("\n".join([INTRODUCTION, *sections()]), encoding="utf-8")
