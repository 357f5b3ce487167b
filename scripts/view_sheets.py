"""Takes a picture of every view, to be looked at: python scripts/view_sheets.py FOLDER [BROWSER...]

There is one sheet for each browser, screen and theme.
"""

import io
import itertools
import sys
import tempfile
from pathlib import Path

from PIL import Image
from playwright.sync_api import expect, sync_playwright

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from widgets.conftest import MODEL
from widgets.lab import Lab, Widget, jupyter_lab, launched

SCREENS = (1024, 768), (1920, 1080)
PAIRS = (
    *(("graph", "ir"), ("source", "debug"), ("passes", "parameters"), ("results", "kernels")),
    *(("values", "inputs"), ("edit", "steer")),
)


def picture(lab: Lab, widget: Widget, views: tuple[str, str]) -> Image.Image:
    for position, view in enumerate(views):
        widget.show(position, view)
    expect(widget.root.locator(".activity")).to_be_hidden()
    lab.page.wait_for_timeout(300)
    return Image.open(io.BytesIO(widget.root.screenshot()))


def sheets(lab: Lab, stem: Path) -> None:
    lab.run(MODEL)
    steps = lab.explore(
        "explorer.lazy.initialize('cpu'); steps = explorer.explore(explorer.lazy)\n"
        "for n in (2, 2, 3): torch.ones(n).to('lazy').exp().sum().item()\nsteps"
    )
    widget = lab.explore("view = explorer.explore(model, x); view.select(line=11); view")
    widget.stage("linalg")
    widget.show(0, "steer").get_by_role("button", name="Try").click()
    for theme, (width, height) in itertools.product(("light", "dark"), SCREENS):
        lab.set_theme(theme)
        lab.page.set_viewport_size({"width": width, "height": height})
        lab.run(f"view.presenting = steps.presenting = {width > 1024}; view.run()")
        shots = [picture(lab, widget, views) for views in (*PAIRS, ("variants", "graph"))]
        shots.append(picture(lab, steps, ("steps", "graph")))
        across, down = (size + 8 for size in shots[0].size)
        sheet = Image.new("RGB", (2 * across, 4 * down), "gray")
        for number, shot in enumerate(shots):
            sheet.paste(shot, (number % 2 * across, number // 2 * down))
        sheet.save(f"{stem}-{width}-{theme}.png")


if __name__ == "__main__":
    (folder := Path(sys.argv[1])).mkdir(exist_ok=True)
    for name in sys.argv[2:] or ("chromium", "firefox"):
        with (
            sync_playwright() as playwright,
            launched(playwright, name) as browser,
            tempfile.TemporaryDirectory() as home,
            jupyter_lab(browser, home) as lab,
        ):
            sheets(lab, folder / name)
