"""The widget in real JupyterLab: a selection, a long listing, and memory as a cell is run again.

python benchmarks/widget.py
"""

import statistics
import sys
import tempfile
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from widgets.lab import Lab, chromium, jupyter_lab

RERUNS = 200
CLICK_EACH_NODE = """async (root) => {
    const times = [];
    for (const node of root.querySelectorAll(".node:not([data-kind$=put])")) {
        const start = performance.now();
        node.dispatchEvent(new MouseEvent("click", { bubbles: true }));
        const isMarked = root.querySelector(".line.selected")?.offsetHeight > 0;  // forces layout
        times.push([performance.now() - start, isMarked]);
        await new Promise(requestAnimationFrame);
    }
    return times;
}"""
JUMP_THROUGH = """async (scroller) => {
    const times = [];
    for (let step = 1; step <= 100; step++) {
        const start = performance.now();
        scroller.scrollTop = (scroller.scrollHeight * step) / 100;
        scroller.dispatchEvent(new Event("scroll"));
        scroller.querySelector(".line").offsetHeight;
        times.push(performance.now() - start);
        await new Promise(requestAnimationFrame);
    }
    return times;
}"""


def spread(milliseconds: list[float]) -> str:
    return f"median {statistics.median(milliseconds):.1f} ms, worst {max(milliseconds):.1f} ms"


def selection(lab: Lab, kernel: psutil.Process) -> None:
    widget = lab.explore(
        "model, x = torchvision.models.resnet18().eval(), torch.randn(1, 3, 224, 224)\n"
        "view = explorer.explore(model, x)\n"
        "view.panes = 'graph:aten', 'ir'; view"
    )
    for stage in ("torch", "linalg"):
        widget.stage(stage)
        widget.pane(0), widget.pane(1)
        kernel.suspend()
        try:
            times, marked = zip(*widget.root.evaluate(CLICK_EACH_NODE), strict=True)
        finally:
            kernel.resume()
        print(
            f"ResNet-18, {stage}, with the kernel suspended: {sum(marked)} of {len(marked)} clicks "
            f"marked their lines; {spread(list(times))}"
        )


def selection_in_llama(lab: Lab) -> None:
    """Each pane is a linked view. A time lasts until the other pane has been laid out."""
    widget = lab.explore(
        "import transformers\n"
        "sizes = dict(hidden_size=128, intermediate_size=256, num_attention_heads=4)\n"
        "model = transformers.LlamaModel(transformers.LlamaConfig(num_hidden_layers=32, **sizes))\n"
        "view = explorer.explore(model.eval(), torch.randint(99, (1, 16)), use_cache=False); view"
    )
    for panes in (
        ("graph", "ir"),
        ("graph", "source"),
        ("graph", "debug"),
        ("graph:aten", "ir:linalg"),
    ):
        lab.run(f"view.panes = {panes}")
        widget.pane(0), widget.pane(1)
        times, marked = zip(*widget.root.evaluate(CLICK_EACH_NODE), strict=True)
        print(
            f"A 32-layer Llama, {panes[1]}: {sum(marked)} of {len(marked)} clicks marked their "
            f"lines; {spread(list(times))}; the target is 100 ms"
        )


def long_listing(lab: Lab) -> None:
    widget = lab.explore(
        "chain = ''.join(f'%v{i + 1} = arith.addi %v{i}, %v0 : i32\\n' for i in range(50_000))\n"
        "text = 'func.func @f(%v0: i32) -> i32 {\\n' + chain + 'return %v50000 : i32\\n}'\n"
        "view = explorer.explore(text); view.panes = 'ir'; view"
    )
    times = widget.pane(0).locator(".scroller").evaluate(JUMP_THROUGH)
    print(f"50,000 lines, a jump to a new screenful: {spread(times)}")


def reruns(lab: Lab, kernel: psutil.Process) -> None:
    lab.run("model = torch.nn.Sequential(torch.nn.Linear(2048, 2048), torch.nn.ReLU())")
    widget = lab.explore("explorer.explore(model, torch.randn(1, 2048))")
    for first in range(1, RERUNS, 50):
        megabytes = []
        for _ in range(50):
            lab.run_again()
            widget.pane(0)
            megabytes.append(kernel.memory_info().rss / 1e6)
        print(
            f"Runs {first} to {first + 49} of a cell with 17 MB of weights: the kernel holds "
            f"{statistics.median(megabytes):.0f} MB (median), {max(megabytes):.0f} MB at most"
        )


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as folder,
        chromium() as browser,
        jupyter_lab(browser, folder) as lab,
    ):
        lab.run("import os, torch, torchvision, explorer")
        kernel = psutil.Process(lab.value("os.getpid()"))
        reruns(lab, kernel)
        lab.clear()
        selection(lab, kernel)
        lab.clear()
        selection_in_llama(lab)
        lab.clear()
        long_listing(lab)
