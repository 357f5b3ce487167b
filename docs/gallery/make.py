"""Draws every picture of the gallery, and writes its page: python docs/gallery/make.py"""

from collections.abc import Iterator
from pathlib import Path

import torch
import torchvision
from models import MODELS

import explorer

HERE = Path(__file__).parent
TITLES = {
    "resnet18": "ResNet-18",
    "gpt2": "GPT-2",
    "unet": "U-Net",
    "training": "A training step of an MLP",
    "vit": "ViT-B/16",
    "bert": "BERT",
    "llama": "Llama 7B",
    "t5": "T5",
    "densenet": "DenseNet-121",
    "mobilenet": "MobileNetV2",
    "inception": "Inception v3",
    "lstm": "An LSTM tagger",
}
INTRODUCTION = """# Gallery

`python docs/gallery/make.py` draws these pictures and writes this page. Each picture is the result
of the call above it, unedited. The models are in [models.py](models.py), and the options are in
[Figures](../figures.md).
"""


def picture(name: str, call: str, **variables: object) -> str:
    """Runs the very call that the page shows."""
    figure = eval(call, {"explorer": explorer, **variables})
    figure.save(HERE / f"{name}.svg")
    print(name, figure)
    facts = f"{len(figure.nodes)} nodes, smallest text {figure.min_font:.1f} pt"
    return f"`{call}`: {facts}.\n\n![{name}]({name}.svg)\n"


def sections() -> Iterator[str]:
    traced = {name: explorer.trace(*make()) for name, make in MODELS.items()}
    yield "## On a slide\n"
    for name, title in TITLES.items():
        yield f"### {title}\n"
        yield picture(f"{name}-slide", f'{name}.draw(fit="slide")', **traced)
    yield "## In a paper's column\n"
    for name in ("resnet18", "gpt2", "unet", "training"):
        yield picture(f"{name}-column", f'{name}.draw(fit="column")', **traced)

    torch.manual_seed(0)
    model, x = torchvision.models.resnet18().eval(), torch.randn(1, 3, 224, 224)
    old = explorer.trace(model, x)
    model.relu = torch.nn.GELU()
    model.fc = torch.nn.Linear(512, 10)
    variables = {
        **traced,
        "x": x,
        "old": old,
        "new": explorer.trace(model, x),
        "program": old.compile(),
        "plain": old.compile(optimize=False),
    }
    calls = {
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
        if heading == "Overlays":
            yield (
                "`program` is ResNet-18 compiled for the CPU, and `plain` is the same with "
                "`optimize=False`. `new` is that model with a GELU in its stem and ten classes. "
                "The times are those of the machine that drew the page.\n"
            )
        for name, call in named.items():
            yield picture(name, call, **variables)


if __name__ == "__main__":
    (HERE / "README.md").write_text("\n".join([INTRODUCTION, *sections()]), encoding="utf-8")
