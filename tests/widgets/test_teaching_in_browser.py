"""Presenting, themes, and what is left when there is no kernel."""

import contextlib
import sys

import pytest
import torch
from playwright.sync_api import expect
from torch import nn
from widgets.lab import Tab, Widget

import explorer

pytestmark = pytest.mark.xdist_group("browser")

SMALLEST_TEXT = """(root) => Math.min(...[...root.querySelectorAll("*")]
    .filter((e) => e.checkVisibility() && !e.matches("title"))
    .filter((e) => e.matches("input, select") || [...e.childNodes].some((n) => n.data?.trim()))
    .map((e) => parseFloat(getComputedStyle(e).fontSize) * (e.getScreenCTM?.().a ?? 1)))"""
OVERFLOWING = """(root) => [...root.querySelectorAll(".bar button, .bar select, .bar input")]
    .filter((e) => e.checkVisibility())
    .filter((e) => e.getBoundingClientRect().right
        > e.closest(".bar").getBoundingClientRect().right)
    .map((e) => e.outerHTML)"""
SHOWS_A_SELECTED_LINE = """(box) => [...box.querySelectorAll(".selected")]
    .some((row) => row.offsetTop >= box.scrollTop - 1
        && row.offsetTop < box.scrollTop + box.clientHeight)"""
SIDE_MARGINS = """(labels) => labels.map((e) =>
    (e.parentNode.querySelector(".shape").getBBox().width - e.getBBox().width) / 2)"""
VIEWS = ("source", "graph", "ir", "debug", "parameters", "inputs", "results")


def test_it_fits_840_by_520_and_presents_at_20_pixels(lab, widget):
    lab.run("view.layout.width = '840px'")
    expect(widget.root).to_have_css("width", "840px")
    assert widget.root.bounding_box()["height"] <= 520
    assert widget.root.evaluate(SMALLEST_TEXT) < 20
    widget.button("Present").click()
    assert widget.root.locator(".stack").first.bounding_box()["height"] > 300
    for view in VIEWS:
        widget.show(1, view)
        assert widget.root.evaluate(SMALLEST_TEXT) >= 19.99, view
        assert widget.root.evaluate(OVERFLOWING) == [], view


def test_full_screen(lab, widget):
    widget.button("Full screen").click()
    expect(widget.root).to_have_css("width", "1280px")
    expect(widget.root).to_have_css("height", "720px")
    widget.button("Full screen").click()
    expect(widget.root).to_have_css("height", "510px")


def test_it_follows_jupyterlabs_theme(lab, widget):
    text = widget.pane(0).locator(".node text").first
    light = text.evaluate("(e) => getComputedStyle(e).fill")
    lab.set_theme("dark")
    try:
        expect(widget.root).to_have_css("background-color", "rgb(22, 25, 29)")
        expect(text).not_to_have_css("fill", light)
    finally:
        lab.set_theme("light")
    expect(widget.root).to_have_css("background-color", "rgb(255, 255, 255)")


def test_the_picture_for_static_readers_is_hidden_while_live(lab, widget):
    picture = lab.page.get_by_alt_text("The graph of Net")
    expect(picture).to_be_attached()
    expect(picture).to_be_hidden()
    lab.run("view.close()")
    expect(picture).to_be_visible()


def test_the_handout_works_from_a_file_with_no_network(lab, widget, browser):
    name = "</script><b>x</b>"
    lab.run(f"view.computation.set_parameter_name('x', {name!r}); view.run()")
    lab.run("view.save_html('handout.html')")
    path = lab.folder / "handout.html"
    text = path.read_text()
    assert not [x for x in (str(lab.folder), sys.prefix, "ipykernel_") if x in text]
    output = lab.value("model(x)[0].tolist()")
    assert f"{output[0]:.4g}  " not in text and '"statistics",' not in text.split("</script>")[0]

    tab = Tab(browser, path.as_uri())
    with contextlib.closing(tab.context):
        tab.page.goto(path.as_uri())
        saved = Widget(tab.page.locator(".explorer"))
        expect(saved.pane(0).locator("svg")).to_contain_text(name)
        saved.pane(0).get_by_label("Search").fill("tanh")
        saved.pane(0).get_by_label("Search").press("Enter")
        saved.stage("linalg")
        expect(saved.pane(1).locator(".line.selected", has_text="math.tanh")).to_be_in_viewport()
        expect(saved.show(0, "source").locator(".line.selected")).to_contain_text(["torch.tanh"])
        for stage in lab.value("list(view.program.stages)"):
            saved.stage(stage)
            assert saved.pane(1).locator(".scroller").evaluate(SHOWS_A_SELECTED_LINE), stage
        expect(saved.show(1, "kernels").locator("tr.selected").first).to_contain_text("tanh")
        expect(saved.show(1, "results")).to_contain_text("Matches eager")
        saved.button("Dark").click()
        expect(saved.show(1, "graph").locator(".node.selected").first).to_be_attached()
    assert (tab.refused, tab.errors) == ([], [])


def test_labels_stay_in_their_boxes_where_only_a_wider_font_is_installed(browser):
    model = nn.Sequential(nn.Conv2d(3, 64, 3), nn.BatchNorm2d(64), nn.AdaptiveAvgPool2d(1)).eval()
    svg = explorer.trace(model, torch.ones(1, 3, 8, 8)).draw(fit="slide").to_svg()
    tab = Tab(browser, "about:blank")
    with contextlib.closing(tab.context):
        tab.page.set_content(f"<style>text {{ font-family: 'DejaVu Sans' }}</style>{svg}")
        margins = tab.page.locator(".node text").evaluate_all(SIDE_MARGINS)
    assert len(margins) >= 5 and min(margins) > 3
    assert (tab.refused, tab.errors) == ([], [])


def test_presenting_hides_the_export_panel_and_leaves_the_graph_as_large_as_it_was(widget):
    picture = widget.pane(0).locator(".canvas")
    before = picture.get_attribute("style")
    widget.button("Present").click()
    widget.pane(0).get_by_role("button", name="Fit").click()
    expect(widget.button("Dark")).to_be_visible()
    widget.button("Present").click()
    expect(picture).to_have_attribute("style", before)
    widget.button("Export").click()
    widget.button("Present").click()
    expect(widget.root.locator(".exports")).to_be_hidden()
