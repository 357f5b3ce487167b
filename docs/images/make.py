"""Takes the pictures of the widget in real JupyterLab, at 1280x720: python docs/images/make.py"""

import sys
import tempfile
from pathlib import Path

from playwright.sync_api import expect

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parents[1] / "tests"))
from widgets.lab import Lab, Widget, chromium, jupyter_lab  # noqa: E402

MODEL = """\
import torch, torchvision, explorer
from torch import nn

class FeedForward(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)

    def forward(self, x):
        hidden = self.up(self.norm(x))
        hidden = nn.functional.gelu(hidden)
        return x + self.down(hidden)

block, tokens = FeedForward(64), torch.randn(64, 64)
resnet = torchvision.models.resnet18().eval()
image = torch.randn(1, 3, 224, 224)"""

RACE = """\
from explorer import language as kl

@explorer.kernel(reference=lambda x: x.flip(1), grid=lambda x: x.shape[0], workgroup=8)
def reverse(x, out):
    row, thread, cells = kl.workgroup_id(0), kl.thread_id(0), kl.shared(8)
    cells[thread] = x[row, thread]
    out[row, thread] = cells[7 - thread]

explorer.explore(reverse.simulate(torch.randn(3, 8)))"""


def take(lab: Lab, widget: Widget, name: str) -> None:
    widget.pane(0), widget.pane(1)
    expect(widget.root.locator(".activity")).to_be_hidden()
    widget.root.evaluate(
        """(root) => {
            root.getRootNode().activeElement?.blur();
            root.getRootNode().host.closest(".jp-Cell").scrollIntoView({ block: "end" });
        }"""
    )
    lab.page.mouse.move(0, 0)
    lab.page.screenshot(path=HERE / f"{name}.png")


def take_threads(lab: Lab) -> None:
    widget = lab.explore(RACE)
    widget.pane(0).get_by_label("Workgroup", exact=True).fill("0")
    expect(widget.root.locator("svg .title")).to_contain_text("by thread")
    widget.root.screenshot(path=HERE / "widget-threads.png")


def main(lab: Lab) -> None:
    lab.run(MODEL)
    take_threads(lab)
    widget = lab.explore("explorer.explore(resnet, image)")
    widget.pane(0).locator(".node[data-module=maxpool]").click()
    take(lab, widget, "widget-light")

    lab.set_theme("dark")
    widget = lab.explore("explorer.explore(block, tokens)")
    widget.stage("linalg")
    widget.show(0, "source").locator(".line", has_text="gelu").click()
    take(lab, widget, "widget-dark")

    lab.set_theme("light")
    expect(widget.show(1, "kernels").locator(".note").last).to_contain_text("A call takes")
    widget.button("Present").click()
    widget.button("Full screen").click()
    expect(widget.root).to_have_css("width", "1280px")
    take(lab, widget, "widget-presenting")


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as folder,
        chromium() as browser,
        jupyter_lab(browser, folder) as lab,
    ):
        main(lab)
