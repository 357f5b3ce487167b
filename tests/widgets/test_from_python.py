"""The widget as a notebook's code uses it, with no browser."""

import gc
import json
import re
import sys
import weakref
from pathlib import Path

import ipywidgets
import pytest
import torch
from torch import nn

import explorer
from explorer.drawing.layout.graphviz import Graphviz
from explorer.widgets import widget as widget_module
from explorer.widgets.frontend.protocol import GetDocument, Retrace

MLIR = """func.func @f(%x: tensor<4xf32>) -> tensor<4xf32> {
  %0 = arith.addf %x, %x : tensor<4xf32>
  return %0 : tensor<4xf32>
}"""


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.head = nn.Sequential(nn.Linear(8, 16), nn.Dropout()), nn.Linear(16, 4)

    def forward(self, x):
        hidden = torch.tanh(self.encoder(x))
        return self.head(hidden)


TANH_LINE = Net.forward.__code__.co_firstlineno + 1


@pytest.fixture
def view():
    return explorer.explore(Net().eval(), torch.randn(2, 8))


def names(selection):
    return [op.name for op in selection.ops]


def test_each_way_to_select(view):
    view.select(line=TANH_LINE)
    assert names(view.selection) == ["aten.t", "aten.addmm", "aten.tanh"]
    view.select(module="head")
    assert {source.module for source in view.selection.sources} == {"head"}
    view.select(parameter="head.weight")
    assert view.selection.parameters == ("head.weight",) and "aten.addmm" in names(view.selection)
    view.select(op="tanh")
    assert [source.line for source in view.selection.sources] == [TANH_LINE]
    view.select()
    assert view.selection is None


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda view: view.select(line=9999), "No op comes from line 9999"),
        (lambda view: view.select(module="heed"), "closest names are .'head'"),
        (lambda view: view.select(parameter="head.wait"), "closest names are .'head.weight'"),
        (lambda view: view.select(op="tanh", module="head"), "takes one of"),
        (lambda view: setattr(view, "stage", "spirv"), "stages are aten, torch, linalg"),
        (lambda view: setattr(view, "device", "tpu"), "tpu"),
        (lambda view: setattr(view, "panes", ("graph", "mlir")), "one or two of source, graph"),
        (lambda view: view.run("cpu", "cpu", "cpu"), "one device or two"),
        (lambda view: view.save_html("missing/page.html"), "folder that exists"),
        (lambda view: explorer.explore(torch.ones(2)), r"explore\(model, x\), not"),
        (lambda view: explorer.explore(None), "until a step has run"),
    ],
)
def test_a_mistake_names_its_remedy(view, mistake, message):
    with pytest.raises(explorer.ExplorerError, match=message):
        mistake(view)


def test_nothing_is_compiled_until_it_is_asked_for(view):
    assert view._workload.programs == {}
    assert {request[0] for request, _ in view._overview["documents"]} == {"source", "ir", "graph"}


def test_it_takes_a_computation_a_program_a_stage_and_mlir(view):
    view.optimize = False
    program = view.program
    assert explorer.explore(view.computation).computation is view.computation
    assert explorer.explore(program, *view.args).program is program
    assert explorer.explore(program.stages["linalg"])._overview["stages"] == ("linalg",)
    opened = explorer.explore(MLIR, torch.ones(4))
    opened.run()
    assert opened._runs["runs"][0]["outputs"][0]["values"].split() == ["2"] * 4


def test_a_run_leaves_the_random_state_and_the_model_alone():
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout())
    view = explorer.explore(model, torch.randn(3, 4))
    view.optimize, state = False, torch.get_rng_state()
    view.run()
    assert view._runs["runs"][0]["agreement"]["ok"]
    assert torch.equal(torch.get_rng_state(), state) and model[0].num_batches_tracked == 0


def test_new_names_outlive_a_new_trace(view):
    view.computation.set_parameter_name("x", "pixels")
    view._answer(Retrace([["5, 8", "float32"]], ""))
    assert view.computation.parameters[0].name == "pixels" and view.args[0].shape == (5, 8)


def test_an_input_that_is_changed_and_changed_back_is_the_users_own():
    x = torch.randn(32, 64)
    view = explorer.explore(torch.neg, x)
    for change in (["1, 64", "float32"], ["32, 64", "int64"], ["?2, 3, 5", "bool"]):
        view._answer(Retrace([change], ""))
        view._answer(Retrace([["32x64", "float32"]], ""))
        assert view.args[0] is x
    view._answer(Retrace([["1, 64", "int8"]], ""))
    view._answer(Retrace([["16, 64", "float64"]], ""))
    assert torch.equal(view.args[0], x[:16].double())


def verdicts(view):
    return [run["agreement"]["ok"] for run in view._runs.get("runs", ())]


def test_another_device_or_level_keeps_the_kernels_and_drops_the_verdict():
    x, kernels = torch.ones(3), {"aten.tanh": torch.exp, ("aten.tanh", "cpu"): torch.tanh}
    view = explorer.explore(explorer.trace(torch.tanh, x).compile("cpu", kernels=kernels), x)
    view.run()
    assert verdicts(view) == [True]
    for trait, value in (("device", "vmvx"), ("optimize", False)):
        setattr(view, trait, value)
        assert verdicts(view) == [] and torch.equal(view.program(x), x.exp())
        view.run()
        assert verdicts(view) == [False]


def test_an_edited_or_loaded_program_is_not_compiled_again_as_another(tmp_path):
    kernels = {"aten._softmax": "softmax.mlir"}
    program = explorer.trace(nn.Softmax(-1), torch.ones(2, 3)).compile("vmvx", kernels=kernels)
    program.save(tmp_path)
    for special in (explorer.load(tmp_path), program.stages["linalg"].apply("cse").compile()):
        view = explorer.explore(special)
        view.optimize = False
        with pytest.raises(explorer.ExplorerError, match=r"would lose.*back to vmvx, optimised"):
            view.run()


def test_a_result_that_arrives_after_a_change_is_not_shown(view):
    view.device = "vmvx"

    def change_the_level_in_mid_run(change):
        if change.new.startswith("Checking"):
            view.optimize = False

    view.observe(change_the_level_in_mid_run, "_activity")
    view.run()
    assert not view.optimize and verdicts(view) == []


def test_run_honours_an_edit_of_opened_mlir_on_each_device():
    view = explorer.explore(MLIR, torch.ones(4))
    basis = view._answer(GetDocument(["editable", "mlir"]))["basis"]
    edit = {"stage": "mlir", "text": MLIR.replace("addf", "subf"), "pipeline": ""}
    view._drafts = [{"id": "1", "basis": basis, **edit}]
    view.run("cpu", "vmvx")
    assert verdicts(view) == [False, False] and view._runs["comparison"]["ok"]


def test_a_module_that_this_graph_lacks_is_dropped_from_those_to_open(view):
    document = view._answer(GetDocument(["graph", "torch", "light", {"expand": ["gone", "head"]}]))
    assert document["options"] == {"expand": ["head"]} and ">addmm<" in document["svg"]


@pytest.mark.filterwarnings("ignore::explorer.drawing.FitWarning")
def test_a_view_that_cannot_fit_its_page_says_what_to_fold(view):
    document = view._answer(GetDocument(["graph", "torch", "light", {"fit": (60, 60)}]))
    assert "choose a larger fit=" in document["advice"]


def test_a_reader_with_no_kernel_gets_a_picture(view, monkeypatch):
    shown = []
    monkeypatch.setattr(widget_module, "display", lambda data, **_: shown.append(data))
    view._ipython_display_()
    live, still = shown
    assert live["application/vnd.jupyter.widget-view+json"]["model_id"] == view.model_id
    assert still["image/png"].startswith("iVBOR") and 'alt="The graph of Net"' in still["text/html"]
    view.close()


def test_the_handout_has_every_stage_and_no_weights_or_paths(tmp_path):
    model = Net().eval()
    nn.init.constant_(model.head.bias, 0.123456)
    view = explorer.explore(model, torch.randn(2, 8))
    view.optimize = False
    view.save_html(tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    state = json.loads(re.search(r'id="state">(.*?)</script>', page)[1])
    stages = [request[1] for request, _ in state["_overview"]["documents"] if request[0] == "ir"]
    assert set(stages) == set(view.program.stages)
    assert Path(__file__).name in page
    for secret in ("0.123", "1.23456", str(Path(__file__).parent), sys.prefix):
        assert secret not in page


def test_the_weights_of_widgets_that_were_never_shown_do_not_pile_up():
    copies = []
    gc.disable()
    try:
        for _ in range(5):
            state = explorer.explore(Net(), torch.randn(2, 8)).computation.recording.state
            copies.append(weakref.ref(next(iter(state.values()))))
    finally:
        gc.enable()
    assert copies[0]() is None


def test_a_layout_does_not_keep_the_explorer_of_a_closed_part_alive():
    view = explorer.explore(Net(), torch.randn(2, 8))
    box = ipywidgets.HBox([view.part("graph")])
    view.select(op="tanh")
    assert box.children[0]._selection["label"] == "tanh"
    box.children[0].close()
    view = weakref.ref(view)
    gc.collect()
    assert view() is None
    box.close()


def test_two_names_differ_by_more_than_a_space():
    computation = explorer.trace(torch.nn.Linear(2, 2), torch.ones(2))
    with pytest.raises(explorer.ExplorerError, match="already named"):
        computation.set_parameter_name("bias", "weight ")


def test_all_that_explore_draws_shares_one_time_limit(monkeypatch):
    starts, positions = set(), Graphviz.positions
    monkeypatch.setattr(
        Graphviz, "positions", lambda x, *y: starts.add(x._started) or positions(x, *y)
    )
    explorer.explore(lambda x: x.sin() + x.cos(), torch.ones(2)).close()
    assert len(starts) == 1


@pytest.mark.filterwarnings("ignore:The rewrite")
def test_a_users_passes_are_listed_and_survive_another_compile():
    passes = [explorer.Rewrite(x.__name__, x, torch.sin) for x in (torch.tanh, torch.cos)]
    x = torch.randn(2, 8)
    view = explorer.explore(explorer.trace(Net().eval(), x).compile("cpu", passes=passes), x)
    for view.optimize in (True, False):
        made, *_, missed = view._answer(GetDocument(["passes", "torch", ""]))["passes"]
        assert made["name"] == "tanh" and "aten.sin" in made["diff"]
        assert "'cos' matches nothing" in missed["miss"]
