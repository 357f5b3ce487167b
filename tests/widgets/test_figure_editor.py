"""The figure editor can be trusted: with the keyboard, with what it exports, and with the edits."""

import pytest
import torch
from playwright.sync_api import expect
from torch import nn
from widgets.lab import Tab, Widget

import explorer

MLIR = """
func.func @main(%a: tensor<4xf32>) -> tensor<4xf32> {
  %b = arith.addf %a, %a : tensor<4xf32>
  %c = math.exp %b : tensor<4xf32>
  return %c : tensor<4xf32>
}"""


def editing(widget, position=0):
    graph = widget.pane(position)
    graph.get_by_role("button", name="Export", exact=True).click()
    return graph


def node(graph, text):
    return graph.locator(".node", has=graph.page.locator("text", has_text=text)).first


def relabel(graph, old, new):
    node(graph, old).dispatch_event("click")  # wherever the pane has scrolled to
    graph.get_by_label("Label").fill(new)
    graph.get_by_label("Label").press("Enter")
    expect(node(graph, new)).to_be_attached()


def saved(lab, widget, format):
    with lab.page.expect_download() as download:
        widget.button(format).click()
    return download.value.suggested_filename, download.value.path().read_bytes()


def assert_the_line_draws_the_view(lab, widget):
    name, svg = saved(lab, widget, "SVG")
    (lab.folder / name).unlink(missing_ok=True)
    widget.button("Copy Python").click()
    expect(widget.button("Copied")).to_be_visible()
    line = lab.page.evaluate("navigator.clipboard.readText()")
    expect(widget.root.locator(".recipe")).to_have_text(line)
    lab.run(line)
    assert (lab.folder / name).read_bytes() == svg


def test_an_edit_keeps_the_keyboard_the_node_and_its_colour(lab, widget):
    graph, cells = editing(widget), lab.page.locator(".jp-Cell").count()
    fill = node(graph, "Linear 16").locator(".shape").get_attribute("fill")
    relabel(graph, "Linear 16", "Mi")
    expect(graph.get_by_label("Label")).to_be_focused()
    lab.page.keyboard.type("xer")  # in the notebook, x would cut the cell
    lab.page.keyboard.press("Enter")
    expect(graph.locator(".node.cursor text").first).to_have_text("Mixer")
    expect(graph.locator(".node.cursor .shape")).to_have_attribute("fill", fill)
    graph.get_by_label("Group").fill("Stem")
    lab.page.keyboard.press("Enter")
    expect(graph.locator(".cluster", has_text="Stem")).to_be_attached()
    expect(graph.get_by_label("Group")).to_be_focused()
    widget.button("Hide").click()
    expect(node(graph, "Mixer")).to_have_count(0)
    expect(graph.locator(".viewport")).to_be_focused()
    lab.page.keyboard.type("x")
    assert lab.page.locator(".jp-Cell").count() == cells


def test_an_op_an_output_and_an_edge_are_edited(lab, widget):
    graph = editing(widget)
    relabel(graph, "Tanh", "Squash")
    relabel(graph, "output", "Scores")
    node(graph, "Squash").dispatch_event("click")
    graph.locator(".viewport").press("e")
    graph.get_by_label("Label").fill(r"$h_t$")
    graph.get_by_label("Colour").fill("#ff0000")
    expect(graph.locator(".math")).to_have_attribute("aria-label", "ht")
    expect(graph.locator(".edge.cursor path").first).to_have_attribute("stroke", "#ff0000")
    graph.get_by_label("Label").fill(r"$\nosuch$")
    graph.get_by_label("Label").press("Enter")
    expect(graph.get_by_role("alert")).to_contain_text("cannot be typeset")
    expect(graph.get_by_label("Label")).to_be_focused()
    lab.wait_until("view.edits['labels']['tanh#1 -> head'] == '$h_t$'")


@pytest.mark.parametrize("format", ["SVG", "DRAWIO"])
def test_export_has_the_edit_that_its_own_click_commits(lab, widget, format):
    graph = editing(widget)
    node(graph, "Tanh").dispatch_event("click")
    graph.get_by_label("Label").fill("Just typed")
    assert b"Just typed" in saved(lab, widget, format)[1]


def test_the_python_line_draws_this_widget_whatever_becomes_of_the_variables(lab):
    lab.run("view = explorer.explore(nn.Tanh(), x); changing = Net().eval()")
    widget = lab.explore("explorer.explore(changing, x)")
    relabel(editing(widget), "Linear 4", "Head")
    lab.run("changing.head = nn.Linear(16, 9)")
    assert_the_line_draws_the_view(lab, widget)


def test_the_python_line_follows_a_variable_and_draws_an_opened_file(lab):
    widget = lab.explore(f"view = explorer.explore({MLIR!r}); view.panes = 'graph'; view")
    graph = editing(widget)
    expect(graph.locator(".recipe")).to_contain_text("view.draw(stage='mlir'")
    relabel(graph, "math.exp", "Exponential")
    lab.run("older, view = view, explorer.explore(model, x)")
    expect(graph.locator(".recipe")).to_contain_text("older.draw(")
    assert_the_line_draws_the_view(lab, widget)


def test_edits_are_in_both_panes_the_handout_and_a_reloaded_page_with_their_undo(lab, browser):
    widget = lab.explore("view = explorer.explore(model, x); view.panes = 'graph', 'graph'; view")
    graph = editing(widget)
    relabel(graph, "Linear 4", "Head")
    relabel(graph, "Tanh", "Squash")
    expect(node(widget.pane(1), "Squash")).to_be_attached()
    lab.wait_until("view.edits == {'labels': {'head': 'Head', 'tanh#1': 'Squash'}}")

    lab.run("view.save_html('edited.html')")
    tab = Tab(browser, "file://")
    tab.page.goto((lab.folder / "edited.html").as_uri())
    expect(node(tab.page.locator(".pane").first, "Squash")).to_be_attached()
    tab.context.close()

    lab.reload()
    widget = Widget(lab.page.locator(".explorer"))
    graph = editing(widget)
    expect(node(graph, "Squash")).to_be_attached()
    expect(graph.get_by_label("Label", exact=True)).to_have_value("Squash")
    expect(graph.get_by_role("button", name="Hide")).to_be_enabled()
    widget.button("Undo").click()
    expect(node(graph, "Tanh")).to_be_attached()
    expect(node(graph, "Head")).to_be_attached()
    lab.run("view.undo()")
    expect(node(graph, "Linear 4")).to_be_attached()
    expect(widget.button("Undo")).to_be_disabled()


def test_a_compact_layout_stays_compact(lab):
    layers = "(nn.Linear(8 + n, 9 + n) for n in range(9))"
    widget = lab.explore(f"explorer.explore(nn.Sequential(*{layers}), x)")
    graph = editing(widget)

    def is_wide():
        box = graph.locator(".canvas svg").bounding_box()
        return box["width"] > box["height"] / 1.5

    assert is_wide()
    relabel(graph, "Linear 9", "First layer")
    assert is_wide()


def test_edits_are_set_and_checked_from_python():
    view = explorer.explore(nn.Sequential(nn.Linear(8, 4), nn.Tanh()), torch.randn(2, 8))
    view.edits = {"colors": {"0": "gold"}, "hide": "1", "shapes": False}
    assert view.edits == {"colors": {"0": "#ffd700"}, "hide": ["1"], "shapes": False}
    assert [x.label for x in view.draw(**view.edits).nodes] == ["input", "Linear 4", "output"]
    for wrong in ({"labels": {"9": "None such"}}, {"depth": 1}):
        with pytest.raises(explorer.ExplorerError, match=r"names '9'|any of 'labels'"):
            view.edits = wrong
    view.undo()
    assert view.edits == {}
    with pytest.raises(explorer.ExplorerError, match="is gone"):
        explorer.Explorer.find("0")
