"""Each view shows the program, inputs, weights and step that are chosen, or says why it cannot."""

import re

import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.xdist_group("browser")

SCHEDULE = 'Schedule(op="aten.mm")\n.parallelize(8, 8)'
# log(2.5), log(1.5), log(0.5) and log(-0.5). Only the last step has a NaN.
LOOP = "for n in range(4):\n    y = {}(torch.full((3,), 2.5 - n){})\n"


def fact(pane, name):
    return pane.locator(".facts div").filter(has=pane.page.get_by_text(name, exact=True))


def failure(widget, position):
    return widget.root.locator(".pane").nth(position).locator(".notice.failed")


def choose(widget, position, view):
    """Chooses a view that may have only a reason to show."""
    widget.root.locator(".chooser").nth(position).select_option(view)


@pytest.mark.parametrize(
    "cell",
    [
        LOOP.format("torch.log", ".to('lazy')") + "    explorer.lazy.mark_step()",
        "fast = torch.compile(lambda x: x.log(), backend='explorer')\n" + LOOP.format("fast", ""),
    ],
    ids=["lazy", "dynamo"],
)
def test_values_and_run_use_the_inputs_of_the_chosen_step(lab, cell):
    lab.run("%load_ext explorer")
    widget = lab.explore(f"%%explore\n{cell}")
    steps, values = widget.pane(0), widget.show(1, "values")
    expect(fact(values, "step")).to_contain_text("4")
    expect(values.locator(".note")).to_contain_text("NaN")
    steps.get_by_label("Step", exact=True).select_option("3")
    expect(fact(values, "range")).to_contain_text("-0.693 to -0.693")
    expect(values.locator(".note")).not_to_contain_text("NaN")
    steps.locator("tbody tr").first.click()
    expect(fact(values, "range")).to_contain_text("0.916 to 0.916")

    steps.locator("tbody tr").last.click()
    expect(fact(values, "step")).to_contain_text("4")
    widget.button("Run on cpu").click()
    card = widget.root.locator(".card")
    expect(card.locator(".verdict .warning")).to_contain_text("is all NaN")
    expect(card).to_contain_text("The inputs are those of step 4")
    assert card.locator(".good").count() == 0
    lab.run("explorer.lazy.shutdown()")


def test_a_second_magic_starts_afresh_and_says_which_inputs_it_dropped(lab):
    lab.run("%load_ext explorer\n%env EXPLORER_STEP_MEGABYTES=0")
    try:
        lab.run("%%explore\n(torch.ones(3).to('lazy').log() + 1).cpu();")
        loop = LOOP.format("torch.log", ".to('lazy')") + "    explorer.lazy.mark_step()"
        widget = lab.explore(f"%%explore\n{loop}")
        first = widget.pane(0).locator("tbody tr").first
        expect(first.locator("td").first).to_have_text("1")
        expect(first).to_contain_text("the first graph")
        first.click()
        choose(widget, 1, "values")
        expect(failure(widget, 1)).to_contain_text("The inputs of step 1 were not kept")
        expect(widget.show(1, "ir")).to_contain_text("torch.aten.log")
    finally:
        lab.run("%env EXPLORER_STEP_MEGABYTES=\nexplorer.lazy.shutdown()")
    expect(lab.run("%%explore cuda\npass")).to_contain_text("No device here runs cuda")
    assert lab.value("'cuda' not in globals()")


def test_values_says_that_inputs_are_made_up(lab):
    widget = lab.explore("explorer.explore(explorer.trace(torch.log, torch.ones(3)))")
    expect(widget.root.locator("footer")).to_contain_text("with made-up inputs")
    expect(widget.show(1, "values").locator(".warning")).to_contain_text("made-up inputs")
    widget.show(0, "kernels").locator("tbody tr").first.click()
    expect(widget.root.locator("footer")).to_contain_text(re.compile("▸.*with made-up inputs"))


def test_kernels_names_the_ops_that_end_a_kernel(lab):
    widget = lab.explore(
        "a = torch.full((8, 8), 1234.0)\nexplorer.explore(lambda a: (a @ a).relu().sum(1), a)"
    )
    kernels = widget.show(0, "kernels")
    kernels.locator("tbody tr").first.click()
    expect(kernels.locator(".boundary")).to_contain_text(re.compile("mm at .* and sum at .* each"))
    expect(widget.show(1, "parameters")).to_contain_text("1234 ± 0")


def test_values_blames_only_a_nan_that_reaches_an_output(lab):
    widget = lab.explore(
        "def masked(a, b):\n    return torch.where(a > 0, a.log(), 0) * b\n"
        "b = torch.ones(2); view = explorer.explore(masked, torch.tensor([-1.0, 2.0]), b); view"
    )
    lab.run("view.select(op='aten.log')")
    note = widget.show(1, "values").locator(".note")
    expect(note).to_contain_text("These NaNs reach no output")
    lab.run("b[1] = torch.nan")
    expect(note).to_contain_text("The first NaN that reaches an output is in b.")
    widget.button("Select it").click()
    expect(fact(widget.pane(1), "range")).to_contain_text("1 to 1")


def test_no_view_passes_old_weights_or_unedited_ir_off_as_the_present(lab):
    widget = lab.explore("net = Net().eval(); view = explorer.explore(net, x); view")
    values, parameters = widget.show(1, "values"), widget.show(0, "parameters")
    lab.run("net.head.weight.data.zero_(); net.head.bias.data.fill_(7)")
    expect(failure(widget, 1)).to_contain_text("It differs in head.weight, head.bias")
    expect(parameters.locator(".warning")).to_contain_text("weights as traced")

    steer = widget.show(0, "steer")
    widget.button("Try").click()
    expect(steer.locator(".note")).to_contain_text("The model has changed since it was traced")
    assert steer.locator(".error, .good").count() == 0
    values.get_by_role("button", name="Trace it again").click()
    expect(fact(values, "range")).to_contain_text("7 to 7")

    edit = widget.show(0, "edit")
    edit.get_by_label("Pass pipeline").fill("cse")
    expect(failure(widget, 1)).to_contain_text("Edited IR gives only its outputs")
    widget.button("Reset").click()
    expect(failure(widget, 1)).to_have_count(0)


def test_kernels_has_the_latest_runs_times_and_can_turn_a_pass_off(lab):
    net = "nn.Sequential(nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2)).eval()"
    widget = lab.explore(f"view = explorer.explore({net}, torch.ones(1, 2, 4, 4)); view")
    kernels = widget.show(0, "kernels")
    expect(kernels.locator("th").last).to_have_text("Eager")
    expect(kernels.locator("tbody tr").first.locator("td").last).to_have_text(re.compile(r"\d .s"))
    for _ in range(2):
        lab.run("view.run()")
        warm = fact(widget.show(1, "results"), "Warm call").locator("dd").inner_text()
        expect(kernels.locator(".note").last).to_contain_text(f"A call takes {warm};")

    widget.button("Roofline").click()
    expect(kernels.get_by_role("img", name="FLOPs per byte")).to_be_visible()
    widget.button("Table").click()
    widget.button("Optimizations").click()
    box = kernels.get_by_role("checkbox").first
    name = box.get_attribute("name")
    box.uncheck()
    expect(widget.root.locator("footer")).to_contain_text(f"without {name}")
    expect(widget.root.locator(".card")).to_have_count(0)
    assert lab.value("set(view.program.plan.options.disabled)") == {name}
    expect(widget.pane(0).get_by_role("checkbox", name=name)).not_to_be_checked()


def test_a_dynamic_programs_kernels_have_the_work_of_the_call(lab):
    widget = lab.explore("view = explorer.explore(torch.exp, explorer.dynamic(x, 0)); view")
    expect(widget.show(0, "kernels").locator("tbody")).to_contain_text("16 FLOP")
    lab.run("view.run('cpu', 'vmvx')")
    expect(widget.show(1, "results").get_by_label("Compare with")).to_have_value("vmvx")


def test_variants_and_typed_text_outlive_other_settings(lab):
    widget = lab.explore("a = torch.randn(16, 16); view = explorer.explore(torch.mm, a, a); view")
    steer = widget.show(0, "steer")
    editor, note = steer.get_by_label("Schedule", exact=True), steer.locator(".note")
    editor.fill(SCHEDULE)
    widget.button("Try").click()
    expect(note).to_contain_text("Variant 1: ✓")

    results = widget.show(1, "results")
    results.get_by_label("Compare with").select_option("vmvx")  # which takes no schedule
    widget.button("Compile and run").click()
    expect(results.locator(".note")).to_contain_text("vmvx matches cpu")
    expect(results.locator(".card[data-device=cpu]")).to_contain_text("with a schedule")

    editor.fill(f"{SCHEDULE}  # not tried")
    results.get_by_label("Optimisation").select_option("plain")
    results.get_by_label("Device", exact=True).select_option("vmvx")
    expect(steer.get_by_label("Target")).to_have_value("vmvx")
    widget.show(1, "inputs")
    widget.button("Trace again").click()
    variants = widget.show(1, "variants")
    expect(variants.locator("tbody tr")).to_contain_text(["out of date"])
    expect(editor).to_have_value(f"{SCHEDULE}  # not tried")

    variants.locator("tbody tr").click()
    widget.button("Show it in every view").click()
    expect(variants.locator("tbody tr.selected")).to_contain_text(["✓"])
    assert variants.locator("tbody tr").count() == 1
    assert lab.value("(view.device, view.optimize, len(view.program.schedules))") == (
        "cpu",
        True,
        1,
    )
    expect(editor).to_have_value(f"{SCHEDULE}  # not tried")


def test_the_example_schedule_applies_and_a_refusal_is_read_whole(lab):
    # IREE rewrites a matmul of one row before it tiles it.
    widget = lab.explore("explorer.explore(nn.Linear(256, 200), torch.randn(1, 256))")
    steer = widget.show(0, "steer")
    editor, note = steer.get_by_label("Schedule", exact=True), steer.locator(".note")
    editor.fill('Schedule(op="aten.mm")\n.tile(64, 64, 128)\n.tile(4, 64, 1)\n.vectorize()')
    widget.button("Try").click()
    expect(note.get_by_role("alert")).to_contain_text("takes every step")
    assert note.evaluate("(e) => e.scrollHeight <= e.clientHeight + 1")
    editor.fill("")
    widget.button("Try an example").click()
    expect(note).to_contain_text("Variant 1: ✓")
    expect(editor).to_have_value(re.compile("^Schedule"))


def test_a_click_on_cancel_stops_a_run_that_a_cell_waits_for(lab):
    widget = lab.explore(
        "slow = nn.Sequential(*(nn.Conv2d(n, n + 1, 3, padding=1) for n in range(3, 63)))\n"
        "view = explorer.explore(slow, torch.randn(1, 3, 16, 16)); view"
    )
    cell = lab.run("view.run()", waits=False)
    expect(widget.root.locator(".activity")).to_contain_text("Compiling for cpu")
    widget.button("Cancel").click()
    expect(cell.locator(".jp-InputPrompt")).to_have_text(re.compile(r"\d"))
    assert "Cancelled" in cell.inner_text() and lab.value("view._runs") == {}
