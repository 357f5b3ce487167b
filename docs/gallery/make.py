"""Draws every picture of the gallery, and writes its page: python docs/gallery/make.py"""

from collections.abc import Iterator
from pathlib import Path

import torch
import torchvision
from architectures import ARCHITECTURES
from finished import FINISHED
from models import MODELS

import explorer

HERE = Path(__file__).parent
SLIDE, PAPER = 'fit="slide"', 'fit="slide", style="paper"'
SIDES = 'mlp.draw(), fused.draw(overlay="fusion")'
CALLS = {
    "Familiar models": {
        "resnet18-slide": f"resnet18.draw({SLIDE})",
        "resnet50-column-paper": 'resnet50.draw(fit="column", style="paper")',
        "vit-slide-paper": f"vit.draw({PAPER})",
        "gpt2-slide": f"gpt2.draw({SLIDE})",
        "llama-column": 'llama.draw(fit="column")',
        "attention": f'llama.draw(focus="model.layers.0.self_attn", {SLIDE})',
        "t5-slide-paper": f"t5.draw({PAPER})",
        "unet-slide": f"unet.draw({SLIDE})",
        "mixtral-slide-paper": f"mixtral.draw({PAPER})",
        "clip-slide-paper": f"clip.draw({PAPER})",
        "densenet-slide": f"densenet.draw({SLIDE})",
        "inception-slide": f"inception.draw({SLIDE})",
    },
    "Steps": {
        "decode-slide": f"decode.draw({SLIDE})",
        "training-slide": f"training.draw({SLIDE})",
        "fusion-slide": f"explorer.side_by_side({SIDES}, {SLIDE})",
    },
    "Overlays": {
        "fusion": f'plain.draw({SLIDE}, overlay="fusion")',
        "time": f"program.draw({SLIDE}, overlay=program.profile(x))",
        "error": f"program.draw({SLIDE}, overlay=program.verify(x))",
        "flops": f'gpt2.draw({SLIDE}, overlay="flops")',
        "phase": f'training.draw({SLIDE}, overlay="phase")',
        "diff": f"new.draw({SLIDE}, overlay=explorer.diff(old, new))",
    },
    "Stages": {
        "linalg": f'plain.stages["linalg"].draw({SLIDE})',
        "flow": f'plain.stages["flow"].draw({SLIDE}, focus="layer2")',
    },
    "Themes": {
        "dark": f'bert.draw({SLIDE}, theme="dark")',
        "print": f'unet.draw({SLIDE}, overlay="memory", theme="print")',
        "projector": f'resnet18.draw({SLIDE}, highlight="layer3", theme="projector")',
    },
}
INTRODUCTION = """# Gallery

`python docs/gallery/make.py` draws these pictures and writes this page. Each picture is the result
of the call above it, unedited. The first eight models come twice: as a first draft, and finished
with a few [options](../figures.md). They are in [architectures.py](architectures.py), and the rest
in [models.py](models.py). Each name stands for `explorer.trace` of its model.

`old` is ResNet-18, and `program` is that compiled for the CPU. `plain` and `fused` are ResNet-18
and `mlp` compiled with `optimize=False`. `new` has a GELU in its stem and ten classes. The times
are those of the machine that drew the page.
"""


def picture(name: str, call: str, **variables: object) -> str:
    """Runs the very call that the page shows."""
    figure = eval(call, {"explorer": explorer, **variables})
    figure.save(HERE / f"{name}.svg")
    print(name, figure)
    code = f"```text\n{call}\n```" if "\n" in call else f"`{call}`"
    return f"{code}\n\n![{name}]({name}.svg)\n"


def sections() -> Iterator[str]:
    traced = {name: explorer.trace(*make()) for name, make in (ARCHITECTURES | MODELS).items()}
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
    for name, (title, call) in FINISHED.items():
        yield f"## {title}\n"
        yield picture(f"{name}-draft", f"{name}.draw({SLIDE})", **variables)
        yield picture(name, call, **variables)
    for heading, named in CALLS.items():
        yield f"## {heading}\n"
        for name, call in named.items():
            yield picture(name, call, **variables)


if __name__ == "__main__":
    (HERE / "README.md").write_text("\n".join([INTRODUCTION, *sections()]), encoding="utf-8")
