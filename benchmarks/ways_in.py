"""Warm inference by each way in, beside eager and Inductor. Writes docs/performance.md.

`python ways_in.py resnet lstm` prints only the rows with those words in their names.
"""

import copy
import json
import subprocess
import sys
import warnings
from collections.abc import Iterator, Sequence

import torch
from inference import WORK, Work
from measurements import Seconds, warm
from report import picked, publish, verdict

import explorer

HEADER = (
    *("Model", "Eager", "Traced, over eager", "Inductor, over eager"),
    *("`torch.compile`, over traced", "Lazy device, over eager"),
)


def measured(work: Work) -> Seconds:
    model, one = work.make()

    def inputs() -> torch.Tensor:
        return torch.cat([one() for _ in range(work.batch)])

    x, marked = inputs(), inputs()
    example = x if work.dynamic is None else explorer.dynamic(x, work.dynamic)
    explorer.lazy.initialize("cpu", strict=True)
    on_device = copy.deepcopy(model).to("lazy")

    def lazily(x: torch.Tensor) -> torch.Tensor:
        result = on_device(x.to("lazy"))
        explorer.lazy.mark_step()
        return result.cpu()

    sides = {
        "eager": model,
        "traced": explorer.trace(model, example).compile("cpu", strict=True),
        "inductor": torch.compile(model),
        "compile": torch.compile(model, backend=explorer.dynamo.backend, options={"strict": True}),
        "lazy": lazily,
    }
    if work.dynamic is not None:
        torch._dynamo.mark_dynamic(marked, work.dynamic)
    for given in (marked, inputs(), inputs()):  # repeated calls take shortcuts, so check them too
        for side in sides.values():
            torch.testing.assert_close(side(given), model(given), rtol=1e-3, atol=1e-3)
    return warm(inputs, seconds=12, **sides)


def rows(names: Sequence[str]) -> Iterator[list[str]]:
    for name in names:
        printed = subprocess.check_output([sys.executable, __file__, "--measure", name], text=True)
        eager, traced, inductor, compiled, lazy = json.loads(printed.splitlines()[-1]).values()
        targets = (compiled / traced, 1.5), (lazy / eager, 1.25)
        yield [
            *(name, f"{eager * 1000:.3g} ms", f"{traced / eager:.2f}", f"{inductor / eager:.2f}"),
            *(f"{ratio:.2f} ({verdict(ratio, target)})" for ratio, target in targets),
        ]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    match sys.argv[1:]:
        case ["--measure", name]:
            with torch.no_grad():
                print(json.dumps(measured(WORK[name])))
        case words:
            publish("ways in", HEADER, rows(picked(WORK, words)), is_whole=not words)
