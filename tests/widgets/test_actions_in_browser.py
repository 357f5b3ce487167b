"""Renaming, tracing again, running, editing and the magics, in real JupyterLab."""

import re
import urllib.parse

import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.xdist_group("browser")

COMPILERS = "[p for p in psutil.Process().children() if p.name().startswith('iree-compile')]"


def rename(pane, position, name):
    field = pane.get_by_label(f"Name of input {position}", exact=True)
    field.fill(name)
    field.press("Enter")
    return field


def test_a_rename_reaches_the_mlir_and_the_graph(lab, widget):
    parameters = widget.show(0, "parameters")
    low, high = lab.value("(x.min().item(), x.max().item())")
    expect(parameters.locator("tbody tr").first).to_contain_text(f"{low:.3g} … {high:.3g}")
    rename(parameters, 0, "input_x")
    expect(widget.pane(1)).to_contain_text("%input_x: !torch.vtensor<[2,8],f32>")
    assert lab.value("view.computation.parameters[0].name") == "input_x"

    field = rename(parameters, 0, "head.bias")
    expect(parameters.get_by_role("alert")).to_contain_text("already named 'head.bias'")
    expect(field).to_have_value("input_x")
    expect(widget.show(1, "graph").locator("svg")).to_contain_text("input_x")


def test_markup_in_a_name_stays_text(lab, widget):
    name = "</script><img src=x onerror=alert(1)>\"'&amp;名"
    rename(widget.show(0, "parameters"), 0, name)
    expect(widget.root.locator("footer")).not_to_contain_text("Working")
    lab.wait_until(f"view.computation.parameters[0].name == {name!r}")
    lab.run(f"view.select(parameter={name!r})")
    expect(widget.root.locator("footer")).to_contain_text(name)
    for view in ("graph", "debug", "ir"):
        expect(widget.show(1, view)).to_contain_text("</script><img")
        assert widget.root.locator("img, script").count() == 0


def test_a_run_on_vulkan_beside_the_cpu(lab, widget):
    results = widget.show(1, "results")
    description = lab.value("next(d.description for d in explorer.devices() if d.name == 'vulkan')")
    results.get_by_label("Device", exact=True).select_option(label=f"vulkan: {description}")
    results.get_by_label("Compare with").select_option("cpu")
    widget.button("Compile and run").click()
    expect(results.locator(".note")).to_contain_text("cpu matches vulkan")

    first = lab.value("model(x)[0, 0].item()")
    for device in ("vulkan", "cpu"):
        card = results.locator(f".card[data-device={device}]")
        expect(card).to_contain_text("✓ Matches eager PyTorch")
        expect(card).to_contain_text("Warm call")
        assert float(card.locator("pre").inner_text().split()[0]) == pytest.approx(first, rel=1e-3)
    assert lab.value("view.program.device.name") == "vulkan"
    widget.stage("spirv")
    expect(widget.show(0, "ir")).to_contain_text("spirv.")


def test_a_green_mark_is_for_the_ir_and_the_device_on_show(lab, widget):
    widget.stage("linalg")
    edit, results = widget.show(0, "edit"), widget.show(1, "results")
    editor, marks = edit.get_by_label("IR to edit"), widget.root.locator(".verdict .good")
    expect(editor).to_have_value(re.compile("math.tanh"))
    original = editor.input_value()
    widget.button("Run on cpu").click()
    widget.button("Run").click()
    expect(marks).to_have_count(2)

    widget.button("Text").click()
    editor.fill(original.replace("math.tanh", "math.sin"))
    assert marks.count() == 0 and widget.button("Result").is_disabled()
    edit.get_by_label("Pass pipeline").fill("canonicalize, cse")
    widget.button("Run edited linalg on cpu").click()
    expect(results.locator(".card")).to_contain_text("(edited linalg)")
    expect(results.locator(".verdict")).to_contain_text(re.compile("aten.tanh at .* whose value"))

    results.get_by_label("Optimisation").select_option("plain")
    expect(results.locator(".card")).to_have_count(0)
    expect(editor).not_to_have_value(re.compile("math.sin"))
    results.get_by_label("Optimisation").select_option("fast")
    expect(editor).to_have_value(re.compile("math.sin"))

    widget.show(1, "inputs")
    widget.button("Trace again").click()
    expect(editor).to_have_value(original)
    expect(edit.get_by_label("Pass pipeline")).to_have_value("")
    widget.button("Run on cpu").click()
    expect(marks).to_have_count(1)
    widget.button("Bring it here").click()
    expect(editor).to_have_value(re.compile("math.sin"))
    expect(marks).to_have_count(0)


TRAINING = """
import os, random, time
draws, modes = [], set()
random.seed(0); torch.manual_seed(0)
while not os.path.exists("stop"):
    with torch.no_grad():
        net.head.bias += 1e-6
    draws.append((random.random(), torch.rand(()).item()))
    modes.add(net.training)
    time.sleep(0.005)
"""


def test_clicks_leave_a_training_cell_alone_and_its_steps_end_a_green_mark(lab):
    widget = lab.explore("net = Net(); view = explorer.explore(net, x); view.run(); view")
    results = widget.show(1, "results")
    expect(results.locator(".good")).to_have_count(1)
    lab.run(TRAINING, waits=False)
    try:
        expect(results.locator(".note")).to_contain_text("since the last change")
        widget.show(0, "inputs").get_by_label("Mode").select_option("eval")
        widget.button("Trace again").click()
        expect(widget.pane(0).locator(".note")).to_have_text("Tracing…")
    finally:
        (lab.folder / "stop").touch()
    lab.wait_until("view._workload.trace.mode == 'eval'")
    lab.run("random.seed(0); torch.manual_seed(0)")
    assert lab.value("draws == [(random.random(), torch.rand(()).item()) for _ in draws]")
    assert lab.value("modes") == {True}

    widget.button("Run on cpu").click()
    expect(results).to_contain_text("Warm call")
    expect(results.locator(".good")).to_have_count(1)
    lab.run("net.head.bias.data.zero_()")
    expect(results.locator(".good")).to_have_count(0)
    widget.button("Run on cpu").click()
    expect(results.locator(".verdict").last).to_contain_text("It differs in head.bias")
    widget.button("Trace it again").click()
    expect(results.locator(".card")).to_have_count(0)
    widget.button("Run on cpu").click()
    expect(results.locator(".good")).to_have_count(1)


def test_a_compile_is_cancelled_and_the_notebook_stays_usable(lab):
    widget = lab.explore(
        "slow = nn.Sequential(*(nn.Conv2d(n, n + 1, 3, padding=1) for n in range(3, 63)))\n"
        "view = explorer.explore(slow, torch.randn(1, 3, 16, 16)); view"
    )
    expect(widget.pane(1)).to_contain_text("torch.aten.convolution")
    assert lab.value(f"len({COMPILERS})") == 0

    widget.button("Run on cpu").click()
    expect(widget.root.locator(".activity")).to_contain_text("Compiling for cpu")
    lab.wait_until(COMPILERS)
    expect(lab.run("6 * 7")).to_contain_text("42")
    widget.stage("aten")
    expect(widget.show(0, "ir")).to_contain_text("aten::convolution")

    widget.button("Cancel").click()
    expect(widget.root.locator(".activity")).to_be_hidden()
    assert lab.value(f"len({COMPILERS})") == 0
    expect(widget.pane(1)).to_contain_text("Nothing has run yet")
    expect(widget.root.locator(".alert")).to_have_count(0)


def test_running_a_cell_again_frees_its_earlier_widgets_unless_they_are_kept(lab):
    lab.run("import weakref; made = []")
    widget = lab.explore("view = explorer.explore(model, x); made.append(weakref.ref(view)); view")
    lab.value("globals().update(first=view)")
    for _ in range(9):
        lab.run_again()
        widget.pane(0)
    alive = lab.value("[each() is not None for each in made]")
    assert alive[:3] == [True, False, False] and len(alive) == 10
    assert lab.value("first.comm is None")

    kept = lab.explore("first")
    kept.stage("aten")
    expect(kept.pane(1)).to_contain_text("aten::tanh")


def test_tracing_again_and_failing(lab, widget):
    inputs = widget.show(0, "inputs")

    def trace(shape):
        inputs.get_by_label("Shape of x").fill(shape)
        widget.button("Trace again").click()

    inputs.get_by_label("Mode").select_option("train")
    trace("5 x 8")
    expect(widget.pane(1)).to_contain_text("%x: !torch.vtensor<[5,8],f32>")
    assert lab.value("'bernoulli' in view.computation.to_string()")
    assert lab.value("(model.training, tuple(x.shape))") == (False, (2, 8))

    inputs.get_by_label("Shape of x").fill("five")
    inputs.get_by_label("Shape of x").press("Enter")
    expect(inputs.get_by_role("alert")).to_contain_text("list of sizes")
    widget.show(1, "results")
    trace("5, 7")
    expect(widget.root.locator(".alert")).to_contain_text("in encoder.0. RuntimeError")
    expect(widget.root.locator(".line.failed")).to_contain_text("self.encoder(x)")
    trace("?5, 8")
    expect(widget.root.locator(".alert")).to_have_count(0)
    expect(widget.show(1, "ir")).to_contain_text("%x: !torch.vtensor<[?,8],f32>")


def test_a_model_that_raises_shows_its_graph_so_far(lab):
    widget = lab.explore(
        "def broken(a):\n    b = a.tanh()\n    return b @ b\n\nexplorer.explore(broken, x)"
    )
    expect(widget.pane(0).locator(".line.failed")).to_have_text("return b @ b")
    expect(widget.pane(1).locator("svg")).to_contain_text("tanh")
    expect(widget.root.locator(".alert")).to_contain_text("RuntimeError")


def test_the_mlir_magic_applies_passes_and_runs_edits(lab):
    lab.run("%load_ext explorer")
    text = (
        "func.func @f(%x: tensor<4xf32>) -> tensor<4xf32> {\n"
        "  %a = arith.mulf %x, %x : tensor<4xf32>\n"
        "  %b = arith.mulf %x, %x : tensor<4xf32>\n"
        "  %c = arith.addf %a, %b : tensor<4xf32>\n"
        "  return %c : tensor<4xf32>\n}"
    )
    widget = lab.explore(f"%%mlir\n{text}")
    edit = widget.pane(0)
    edit.get_by_label("Pass pipeline").fill("cse")
    widget.button("Apply").click()
    expect(edit.locator(".note")).to_have_text("−1 arith.mulf")
    expect(edit.locator(".line.removed").first).to_contain_text("arith.mulf")
    widget.button("Graph").click()
    for side, count in (("Before", 2), ("After", 1)):
        picture = urllib.parse.unquote(edit.get_by_alt_text(f"{side} cse").get_attribute("src"))
        assert picture.count(">arith.mulf</text>") == count
    widget.button("Run").click()
    expect(edit.locator(".card")).to_contain_text("✓ Matches")

    widget.button("Text").click()
    edit.get_by_label("IR to edit").fill(text.replace("addf", "subf"))
    widget.button("Run").click()
    expect(edit.locator(".card .verdict")).to_contain_text("✗")
    assert edit.locator(".card pre").inner_text().split() == ["0"] * 4

    widget.button("Text").click()
    edit.get_by_label("IR to edit").fill(text.replace("%a, %b", "%a, %typo"))
    widget.button("Apply").click()
    expect(edit.get_by_role("alert")).to_contain_text("undeclared")
    marked = "(area) => area.value.slice(area.selectionStart, area.selectionEnd)"
    assert "%typo" in edit.get_by_label("IR to edit").evaluate(marked)


def test_mlir_that_does_not_parse_is_mended_and_a_function_is_chosen_and_given_inputs(lab):
    lab.run("%load_ext explorer")
    function = (
        "func.func @{}(%x: f32) -> f32 {{\n  %y = arith.{} %x, %x : f32\n  return %y : f32\n}}\n"
    )
    text = function.format("double", "addf") + function.format("square", "mulf")
    widget = lab.explore(f"%%mlir -d mlir-jit\n{text.replace('mulf %x', 'mulf %z')}")
    edit = widget.pane(0)
    expect(edit.get_by_role("alert")).to_contain_text("line 7: use of undeclared")
    edit.get_by_label("IR to edit").fill(text)
    widget.button("Apply").click()
    expect(widget.root.locator(".pane svg")).to_contain_text("@double")
    widget.root.get_by_label("Function", exact=True).select_option("square")
    expect(widget.root.locator(".pane svg")).not_to_contain_text("arith.addf")
    widget.show(0, "inputs").get_by_label("Values of x").fill("1.5")
    widget.button("Use these").click()
    lab.wait_until("_view.args == (1.5,)")
    widget.root.locator("header .primary").click()
    expect(widget.root.locator(".card pre")).to_have_text("2.25")
    expect(widget.root.locator(".card")).to_contain_text("Warm call")


def test_the_explore_magic_shows_hits_and_recompiles(lab, tmp_path):
    lab.run(f"%load_ext explorer\n%env EXPLORER_CACHE={tmp_path}")
    widget = lab.explore(
        "%%explore\n"
        "for size in (3, 3, 3, 5):\n"
        "    y = torch.ones(size).to('lazy').tanh()\n"
        "    explorer.lazy.mark_step()"
    )
    steps = widget.pane(0)
    expect(steps.locator(".note")).to_have_text("4 steps: 2 compiles, 2 cache hits.")
    expect(steps.locator("tbody tr")).to_contain_text(["Compiled", "Cache hit ×2", "f32[5]"])
    expect(widget.pane(1).locator("svg")).to_contain_text("5")
    steps.locator("tbody tr").first.click()
    expect(widget.show(1, "ir")).to_contain_text("!torch.vtensor<[3],f32>")
    expect(widget.show(0, "source")).to_contain_text("for size in")
    lab.run("explorer.lazy.shutdown()")
