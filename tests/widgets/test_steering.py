"""The Steer and Variants views, and a sweep's progress."""

import pytest
import torch
from playwright.sync_api import expect

import explorer
from explorer.widgets.state.steering import Steering

pytestmark = pytest.mark.xdist_group("browser")

SETUP = "a = torch.randn(48, 48)\ndef f(a):\n    y = a @ a\n    return y.relu()\n"
TYPED = 'Schedule(op="aten.mm")\n.tile(8, 16, 1)\n.pack(4)\n.vectorize()'


def test_variants_are_tried_listed_and_compared(lab):
    widget = lab.explore(f"{SETUP}view = explorer.explore(f, a)\nview")
    steer = widget.show(0, "steer")
    steer.get_by_label("Target").select_option("mlir-jit")
    editor = steer.get_by_label("Schedule", exact=True)
    editor.fill(TYPED)
    widget.button("Try").click()
    expect(steer.get_by_role("alert")).to_contain_text("pack(4) cannot apply")
    assert editor.evaluate("(e) => e.value.slice(e.selectionStart, e.selectionEnd)") == ".pack(4)"
    editor.fill(TYPED.replace("\n.pack(4)", ""))
    widget.button("Try").click()
    expect(steer.locator(".note")).to_contain_text("Variant 1: ✓")
    widget.button("Picture").click()
    expect(steer.get_by_role("img")).to_be_visible()
    steer.get_by_label("Target").select_option("aarch64")
    widget.button("Try").click()
    expect(steer.locator(".note")).to_contain_text("Variant 2: not run")
    variants = widget.show(1, "variants")
    variants.locator("tbody tr").first.click()
    lab.run(f"assert {variants.locator('.recipe').inner_text()}.verify(a)")
    widget.stage("asm")
    widget.button("Side by side").click()
    expect(variants.locator(".note")).to_contain_text("Instructions:")
    widget.show(0, "source").locator(".line", has_text="a @ a").click()
    for side in variants.locator(".pair > .column").all():
        expect(side.locator(".line.selected").first).to_be_visible()


def test_a_sweep_shows_its_progress_and_can_be_cancelled(lab):
    tiled = "lambda n: explorer.Schedule('mm').tile(n, 8)"
    lab.run(f"{SETUP}s = explorer.sweep(explorer.trace(f, a), {tiled}, {{'n': range(1, 900)}}, a)")
    expect(lab.page.get_by_role("cell", name="verified").first).to_be_visible()
    lab.page.get_by_role("button", name="Cancel", exact=True).last.click()
    expect(lab.page.get_by_text("and then it was cancelled")).to_be_visible()
    lab.run("assert 0 < len(s) < 899")


@pytest.mark.parametrize(
    ("text", "line"),
    [("__import__('os').getcwd()", 1), ("Schedule()\n.tile(2 ** 3)", 2), ("Schedule(\n.tile(", 2)],
)
def test_the_editor_runs_no_code(text, line):
    with pytest.raises(explorer.ScheduleError) as raised:
        _ = Steering(schedule=text).options
    assert raised.value.line == line


@pytest.mark.parametrize("target", ["mlir-jit", "riscv64"])
def test_a_widget_keeps_the_schedule_of_what_it_is_given(target):
    a, schedule = torch.ones(8, 8), explorer.Schedule("mm").tile(4, 4, 1).vectorize()
    view = explorer.explore(explorer.trace(torch.mm, a, a).lower(target, schedule=schedule), a, a)
    view.optimize, view.stage = False, "scheduled"
    assert view.program.schedules == [schedule] and view.program.target.name == target
