"""The Threads view: a kernel's simulation, in which a thread is picked."""

import pytest
import torch
from language.course_kernels import softmax, transpose
from playwright.sync_api import expect

import explorer
from explorer.widgets.documents import catalog

pytestmark = pytest.mark.xdist_group("browser")

RACY = """\
from explorer import language as kl

@explorer.kernel(reference=lambda x: x.flip(1), grid=lambda x: x.shape[0], workgroup=8)
def reverse(x, out):
    row, t, cells = kl.workgroup_id(0), kl.thread_id(0), kl.shared(8)
    cells[t] = x[row, t]
    out[row, t] = cells[7 - t]

explorer.explore(reverse.simulate(torch.randn(3, 8)))
"""


def test_a_click_picks_a_workgroup_and_then_a_thread(lab):
    widget = lab.explore(RACY)
    pane = widget.pane(0)
    title = pane.locator("svg .title")
    expect(title).to_have_text("reverse, by workgroup")
    pane.locator("[data-workgroup='2'] rect").first.click(position={"x": 5, "y": 5})
    expect(title).to_have_text("reverse, by thread in workgroup 2")
    pane.locator("[data-thread='5'] rect").first.click(position={"x": 5, "y": 5})
    expect(title).to_have_text("reverse, thread 5 of workgroup 2")
    pane.get_by_label("Thread", exact=True).fill("99")
    expect(title).to_have_text("reverse, thread 7 of workgroup 2")
    widget.button("Back").click()
    expect(title).to_have_text("reverse, by thread in workgroup 2")
    expect(pane.locator(".findings")).to_contain_text("Missing barrier")
    widget.button("Show thread 0 of workgroup 0").click()
    expect(title).to_have_text("reverse, thread 0 of workgroup 0")


def test_each_kernel_of_a_model_is_simulated_on_its_own_operands():
    class Model(torch.nn.Linear):
        def forward(self, x):
            return softmax(transpose(super().forward(x)))

    widget = explorer.explore(Model(4, 5), torch.randn(3, 4))
    shown = catalog.make(widget._state, ["threads", 1, 99, None, "light", 600, 400])
    assert [name.split()[0] for name in shown["calls"]] == ["transpose", "softmax"]
    assert (shown["workgroup"], dict(shown["counts"])["global writes"]) == (4, 15)
    assert "threads" in widget._overview["views"]
    assert "threads" not in explorer.explore(torch.sin, torch.ones(2))._overview["views"]
