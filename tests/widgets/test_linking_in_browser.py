"""One selection, the graph and the IR, in real JupyterLab."""

import psutil
import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.xdist_group("browser")

SELECTED_LINES = """async (scroller) => {
    const numbers = new Set();
    for (let top = 0; top < scroller.scrollHeight; top += scroller.clientHeight) {
        scroller.scrollTop = top;
        await new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)));
        scroller.querySelectorAll(".selected").forEach((x) => numbers.add(+x.dataset.index + 1));
    }
    return [...numbers].sort((a, b) => a - b);
}"""


def line(pane, text):
    return pane.locator(".line", has_text=text).first


def test_a_source_line_marks_its_linalg_and_its_kernel(lab, widget):
    line(widget.show(0, "source"), "torch.tanh").click()
    expect(widget.pane(1).locator(".line.selected")).to_contain_text(["torch.aten.tanh"])

    widget.stage("linalg")
    ir = widget.pane(1)
    expect(ir.locator(".line.selected", has_text="math.tanh")).to_be_in_viewport()
    marked = ir.locator(".scroller").evaluate(SELECTED_LINES)
    text = lab.value("view.program.stages['linalg'].to_string()").split("\n")
    assert marked == lab.value("list(view.program.stages['linalg'].lines(line=12))")
    assert not any("matmul" in text[number - 1] for number in marked)

    kernels = widget.show(1, "kernels")
    fused = lab.value(
        "[d.name for d in view.program.dispatches if any(s.line == 12 for s in d.sources)]"
    )
    assert fused[0].endswith(kernels.locator("tr.selected .kernel").first.inner_text())
    expect(kernels.locator("tr.selected")).to_have_count(len(fused))
    assert 0 < len(fused) < kernels.locator("tbody tr").count()
    expect(kernels.locator(".note").last).to_contain_text("eager PyTorch takes")

    kernels.locator("tbody tr", has_text="head").last.click()
    expect(widget.pane(0).locator(".line.selected")).to_contain_text(["self.head(hidden)"])
    expect(kernels.locator(".boundary")).to_contain_text("is returned")


def test_python_reads_sets_and_observes_the_selection(lab, widget):
    lab.run("seen = []; view.observe(lambda change: seen.append(change.new), 'selection')")
    line(widget.pane(1), "torch.aten.tanh").click()
    lab.wait_until("seen")
    assert lab.value("[(op.name, op.source.line) for op in seen[0].ops]") == [("aten.tanh", 12)]

    lab.run("view.select(parameter='head.weight')")
    expect(widget.pane(1).locator(".line.selected").first).to_contain_text("%head.weight:")
    expect(widget.pane(0).locator(".node.selected")).to_have_attribute("data-module", "head")


def test_selecting_needs_no_kernel(lab, widget):
    graph, ir = widget.pane(0), widget.pane(1)
    kernel = psutil.Process(lab.value("psutil.Process().pid"))
    kernel.suspend()
    try:
        graph.locator(".node", has_text="tanh").click()
        expect(ir.locator(".line.selected")).to_contain_text(["torch.aten.tanh"])
    finally:
        kernel.resume()


def test_an_observers_error_shows_in_the_widget(lab, widget):
    lab.run("view.observe(lambda change: 1 / 0, 'selection')")
    line(widget.pane(1), "torch.aten.tanh").click()
    expect(widget.root.locator(".alert")).to_contain_text("ZeroDivisionError")
    widget.button("Dismiss").click()
    expect(widget.root.locator(".alert")).to_have_count(0)


def test_two_widgets_stay_independent(lab, widget):
    other = lab.explore("other = explorer.explore(model, x); other")
    line(other.pane(1), "torch.aten.tanh").click()
    other.stage("aten")
    lab.run("other.computation.set_parameter_name('x', 'pixels')")
    expect(other.pane(1)).to_contain_text("# pixels")
    expect(other.pane(0).locator(".node.selected")).to_have_count(1)

    expect(widget.root.locator(".selected")).to_have_count(0)
    expect(widget.root).not_to_contain_text("pixels")
    assert lab.value("(view.selection, view.stage)") == (None, "torch")


def test_parts_share_a_selection_in_a_layout(lab):
    cell = lab.run(
        "import ipywidgets; view = explorer.explore(model, x)\n"
        "ipywidgets.HBox([view.part('source'), view.part('ir:aten')])"
    )
    source, ir = cell.locator(".explorer").nth(0), cell.locator(".explorer").nth(1)
    line(source, "torch.tanh").click()
    expect(ir.locator(".line.selected")).to_contain_text(["aten::tanh"])
    assert source.bounding_box()["y"] == ir.bounding_box()["y"]


def test_the_graph_is_driven_by_keyboard_alone(lab, widget):
    cells = lab.page.locator(".jp-Cell").count()
    graph = widget.pane(0)
    graph.get_by_label("Search").fill("encoder.0")
    graph.get_by_label("Search").press("Enter")
    expect(graph.locator(".details")).to_contain_text("encoder.0.weight f32[16, 8]")
    graph.locator(".viewport").focus()
    lab.page.keyboard.press("ArrowDown")
    expect(widget.root.locator("footer")).to_contain_text("aten.tanh")

    before = graph.locator("svg").bounding_box()["width"]
    lab.page.keyboard.type("+dd")  # d d is how JupyterLab deletes a cell
    assert graph.locator("svg").bounding_box()["width"] == pytest.approx(before * 1.25, rel=0.01)
    lab.page.keyboard.press("Escape")
    expect(widget.root.locator(".selected")).to_have_count(0)
    assert lab.page.locator(".jp-Cell").count() == cells


def test_modules_close_and_open_and_the_view_is_exported(lab):
    widget = lab.explore(
        "nested = nn.Sequential(nn.Sequential(nn.Linear(8, 8), nn.Tanh()), nn.Linear(8, 2))\n"
        "explorer.explore(nested, x)"
    )
    graph = widget.pane(0)
    graph.locator(".node[data-module='0.1']").click()
    widget.button("Close 0").click()
    expect(graph.locator(".node[data-module='0.1']")).to_have_count(0)
    graph.get_by_label("Overlay", exact=True).select_option("flops")
    expect(graph.locator(".legend")).to_be_attached()

    widget.button("Export").click()
    saved = {}
    for format in ("SVG", "PNG", "PDF"):
        with lab.page.expect_download() as download:
            widget.button(format).click()
        assert download.value.suggested_filename == f"Sequential.{format.lower()}"
        saved[format] = download.value.path().read_bytes()
    assert saved["PNG"].startswith(b"\x89PNG") and saved["PDF"].startswith(b"%PDF")

    expect(graph.locator(".recipe")).to_contain_text("explorer.Explorer.find(")
    widget.button("Copy Python").click()
    lab.run(lab.page.evaluate("navigator.clipboard.readText()"))
    assert (lab.folder / "Sequential.svg").read_bytes() == saved["SVG"]

    graph.locator(".node[data-module='0']").dblclick()
    expect(graph.locator(".node[data-module='0.1']")).to_have_count(1)


def test_a_figure_is_edited_by_hand_and_its_python_line_draws_the_same(lab):
    widget = lab.explore(
        "edited = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2), nn.Sigmoid())\n"
        "explorer.explore(edited, x)"
    )
    graph = widget.pane(0)
    widget.button("Export").click()
    first = graph.locator(".node[data-module='0']")
    first.click()
    graph.get_by_label("Label").fill("Encoder <1>")
    graph.get_by_label("Label").press("Enter")
    expect(first).to_contain_text("Encoder <1>")
    graph.get_by_label("Colour").fill("#ffd700")
    expect(first.locator(".shape")).to_have_attribute("fill", "#ffd700")
    graph.get_by_label("Group").fill("Stem")
    graph.get_by_label("Group").press("Enter")
    expect(graph.locator(".cluster")).to_contain_text("Stem")
    graph.locator(".node[data-module='1']").click()
    widget.button("Hide").click()
    expect(graph.locator(".node[data-module='1']")).to_have_count(0)
    graph.get_by_label("Overlay", exact=True).select_option("flops")
    graph.get_by_label("Second overlay").select_option("memory")
    graph.locator("select[aria-label='Flow']").select_option("up")
    expect(graph.locator(".recipe")).to_contain_text("direction='up'")
    expect(graph.locator(".recipe")).to_contain_text("overlay=['flops', 'memory']")

    saved = {}
    for format in ("SVG", "TEX", "PPTX"):
        with lab.page.expect_download() as download:
            widget.button(format).click()
        saved[format] = download.value.path().read_bytes()
    assert b"tikzpicture" in saved["TEX"] and saved["PPTX"].startswith(b"PK")
    lab.run(graph.locator(".recipe").text_content())
    assert (lab.folder / "Sequential.svg").read_bytes() == saved["SVG"]


def test_a_value_shows_its_definition_and_uses(lab):
    widget = lab.explore(
        "view = explorer.explore(lambda a: (a.tanh() + 1) * a, x); view.panes = 'ir'; view"
    )
    ir = widget.pane(0)
    text = lab.value("view.computation.to_string()").split("\n")
    definition, *uses = [number for number, each in enumerate(text, 1) if "%a" in each]
    line(ir, "torch.aten.mul").locator(".value", has_text="%a").click()
    expect(ir.locator(".uses")).to_have_text(
        f"%a is defined on line {definition} and has 2 uses: {uses[0]} {uses[1]}"
    )
    expect(ir.locator(".followed")).to_have_count(3)
    expect(ir.locator(".note")).to_contain_text("ATen is PyTorch's set of tensor operations")


def test_operand_types_are_left_out_until_asked_for_or_found(lab, widget):
    ir = widget.pane(1)
    tanh = line(ir, "torch.aten.tanh")
    expect(tanh).to_contain_text(": … -> !torch.vtensor<[2,16],f32>")
    tanh.locator(".elision").click()
    expect(tanh).to_contain_text(": !torch.vtensor<[2,16],f32> -> ")
    ir.get_by_label("Search").fill("!torch.int, !torch.int")
    expect(ir.locator(".line.cursor")).to_contain_text("!torch.int, !torch.int")
    ir.get_by_role("button", name="Copy").click()
    copied = lab.page.evaluate("navigator.clipboard.readText()")
    assert copied == lab.value("view.computation.to_string().rstrip()")


def test_a_long_graph_is_cut_into_columns_only_in_a_wide_pane(lab):
    widget = lab.explore(
        "chain = nn.Sequential(*(nn.Linear(n, n + 1) for n in range(8, 22)))\n"
        "view = explorer.explore(chain, x); view"
    )
    last = widget.pane(0).locator(".node[data-kind=output]")
    expect(last).to_be_in_viewport(ratio=0.9)
    lab.value("setattr(view.layout, 'width', '840px')")
    expect(last).not_to_be_in_viewport()


def test_fifty_thousand_lines_are_searched_but_not_all_drawn(lab):
    widget = lab.explore(
        "chain = ''.join(f'%v{i + 1} = arith.addi %v{i}, %v0 : i32\\n' for i in range(50_000))\n"
        "view = explorer.explore('func.func @f(%v0: i32) -> i32 {\\n' + chain"
        " + '%end = arith.muli %v50000, %v0 : i32\\nreturn %end : i32\\n}')\n"
        "view.panes = 'ir'; view"
    )
    ir = widget.pane(0)
    ir.get_by_label("Search").fill("arith.muli")
    expect(ir.locator(".count")).to_have_text("1/1")
    expect(ir.locator(".line.cursor mark").first).to_be_visible()
    assert int(ir.locator(".line.cursor").get_attribute("data-index")) > 50_000
    assert ir.locator(".line").count() < 100


def test_passes_are_stepped_through_with_the_arrow_keys(lab, widget):
    widget.stage("linalg")
    passes = widget.show(1, "passes")
    names = lab.value("[each.name for each in view.program.stages['linalg'].passes()]")
    chosen = passes.get_by_label("Pass", exact=True).locator("option:checked")
    expect(chosen).to_have_text(f"1/{len(names)} {names[0]}")
    passes.locator(".scroller").press("ArrowRight")
    expect(chosen).to_have_text(f"2/{len(names)} {names[1]}")
    expect(passes.locator(".line.added, .line.removed").first).to_be_attached()


def test_keys_stay_in_the_widget_after_a_click_on_its_foot(lab, widget):
    widget.root.locator("footer .selection").click()
    lab.page.keyboard.press("m")
    lab.run("view.select(module='head')")
    widget.button("Clear").click()
    lab.page.keyboard.press("m")
    expect(widget.root).to_be_focused()
    expect(lab.page.locator(".jp-MarkdownCell")).to_have_count(0)


def test_a_later_stage_offers_only_the_overlays_that_it_can_show(widget):
    offered = widget.pane(0).get_by_label("Overlay", exact=True).locator("option")
    expect(offered.filter(has_text="FLOPs")).to_have_count(1)
    widget.stage("linalg")
    expect(offered).to_have_text(["Overlay", "Tier", "Time", "Error", "Magnitude", "Phase"])


def test_values_follow_the_selection(lab, widget):
    values = widget.show(1, "values")
    expect(values.locator(".facts")).to_contain_text("f32[2, 4]")
    line(widget.show(0, "source"), "torch.tanh").click()
    span = lab.value("'{:.3g} to {:.3g}'.format(*model.encoder(x).tanh().detach().aminmax())")
    expect(values.locator(".facts")).to_contain_text(span)
    expect(values.get_by_role("img")).to_be_visible()
