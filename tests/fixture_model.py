"""The model behind tests/fixtures, which uses each part of the saved format.

A format's fixtures are written once, with `python tests/fixture_model.py FOLDER`, and never again.
The folder is named for the version.
They are for vmvx, whose binaries run on any processor.
"""

import collections
import linecache
import sys
import types
from pathlib import Path

import torch

import explorer
from explorer import lazy

Summary = collections.namedtuple("Summary", "scores positive rows")


class Scorer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding.from_pretrained(torch.arange(-6.0, 6).view(4, 3) / 4)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, batch, scale=2.0):
        x = self.table(batch["ids"]) * scale
        if x.sum() > 100:
            x = x / 100
        self.calls += 1
        x = x + torch.empty_like(x).uniform_() + self.calls
        batch["seen"].add_(1)
        return {"summary": Summary(x, x[x > 0], x.shape[0] // 2), "version": (1, None)}


def batch(*ids):
    return {"ids": torch.tensor(ids), "seen": torch.zeros(1)}


def remember(x, memory):
    memory["recent"] = [*memory["recent"][1:], x * 2]
    memory["totals"].all = memory["totals"].all + x
    memory["totals"].tags.add("seen")
    return sum(memory["recent"]), memory


def memory():
    totals = types.SimpleNamespace(all=torch.zeros(2), tags={"seen"})
    return {"recent": [torch.zeros(2), torch.ones(2)], "totals": totals}


def train(steps):
    torch.manual_seed(0)
    model = torch.nn.Linear(3, 2).to("lazy")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(4, 3).to("lazy")).square().mean().backward()
        optimizer.step()
        lazy.mark_step()


def write_version_1(folder):
    example = batch(0, 1, 3)
    example["ids"] = explorer.dynamic(example["ids"], 0)
    explorer.trace(Scorer(), example, scale=2.0).compile("vmvx").save(folder / "program")
    lazy.initialize("vmvx")
    with explorer.record_calls(folder / "calls"):
        train(steps=2)


def write_version_2(folder):
    explorer.trace(remember, torch.ones(2), memory()).compile("vmvx").save(folder / "program")


if __name__ == "__main__":
    # Run again under a bare file name, so that no local path enters the source map.
    text, name = Path(__file__).read_text(), Path(__file__).name
    linecache.cache[name] = (len(text), None, text.splitlines(keepends=True), name)
    scope = {"__name__": "fixture_model"}
    exec(compile(text, name, "exec"), scope)
    folder = Path(sys.argv[1])
    scope[f"write_{folder.name}"](folder)
