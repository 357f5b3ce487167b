"""After any sequence of actions, every view equals that of a fresh widget in the same state."""

import copy
import json
import random

import pytest
import torch
from torch import nn

import explorer
from explorer.widgets.frontend import protocol
from explorer.widgets.state.stamps import is_current

DOCUMENTS = [
    ["ir", "linalg"],
    ["ir", "torch"],
    ["editable", "torch"],
    ["debug"],
    ["kernels"],
    ["statistics"],
    ["value", [], []],
    ["value", [], [0]],
    ["graph", "torch", "light", {"overlay": "magnitude"}],
]


class Browser:
    """Keeps each document for as long as its stamp is current, as the real front end does."""

    def __init__(self, view):
        self.view, self.documents = view, {}

    def ask(self, request):
        replies = []
        self.view.send = lambda reply, buffers: replies.append(reply)
        self.view.serve = lambda request, reply: reply(lambda: self.view._answer(request))
        message = {"id": "test-1", "action": type(request).__name__, "values": list(request)}
        self.view._on_request(None, message, [])
        answer = replies[0].get("error") or replies[0]["result"]
        assert "details" not in (answer or {}), answer["details"]
        return answer

    def document(self, key):
        known = self.documents.get(json.dumps(key))
        if known is None or not is_current(known["stamp"], self.view._versions):
            known = self.documents[json.dumps(key)] = self.ask(protocol.GetDocument(key))
        return {name: x for name, x in known.items() if name not in ("stamp", "basis")}

    def type_pipeline(self, pipeline):
        basis = self.ask(protocol.GetDocument(["editable", "torch"]))["basis"]
        others = [x for x in self.view._drafts if x["basis"] != basis]
        draft = {"id": pipeline, "basis": basis, "stage": "torch", "text": None}
        self.view._drafts = [*others, {**draft, "pipeline": pipeline}] if pipeline else others


def explored(model, x):
    return explorer.explore(model, x)  # on one line, so that every trace has the same source


def without_times(results):
    return [{**run, "times": None} for run in results.get("runs", ())]


class Session:
    """Keeps its own account of the state, from which it sets the fresh widget up."""

    def __init__(self, shell):
        self.shell = shell
        torch.manual_seed(0)
        self.model, self.x = nn.Sequential(nn.Linear(3, 2), nn.Tanh()), torch.ones(2, 3)
        self.traced, self.name = copy.deepcopy(self.model), "input"
        self.view = explored(self.model, self.x)
        self.browser = Browser(self.view)
        self.chosen = {"device": "cpu", "optimize": True, "disable": ()}
        self.flags, self.pipelines, self.variants = {}, {}, []

    @property
    def program(self):
        """What an edit belongs to, within one trace."""
        return *self.chosen.values(), self.flags.get(self.chosen["device"], "")

    def cell_ends(self):
        self.shell.events.trigger("post_run_cell", None)

    def toggle(self, name, first, second):
        self.chosen[name] = second if self.chosen[name] == first else first
        setattr(self.view, name, self.chosen[name])

    def change_a_weight(self):
        self.model[0].bias.data.add_(1)
        self.cell_ends()

    def change_the_input(self):
        self.x.add_(1)
        self.cell_ends()

    def trace_again(self):
        self.browser.ask(protocol.Retrace([["2, 3", "float32"]], ""))
        self.traced, self.pipelines = copy.deepcopy(self.model), {}

    def rename(self):
        self.name += "_"
        self.browser.ask(protocol.Rename(0, self.name))

    def edit(self, pipeline):
        self.browser.type_pipeline(pipeline)
        self.pipelines[self.program] = pipeline

    def steer(self, flags):
        self.browser.ask(protocol.TryVariant(self.chosen["device"], flags, ""))
        self.flags[self.chosen["device"]] = flags
        if (variant := (dict(self.chosen), flags)) not in self.variants:
            self.variants.append(variant)

    def show_a_variant(self, number):
        self.browser.ask(protocol.ShowVariant(number))
        if number <= len(self.variants):
            chosen, flags = self.variants[number - 1]
            self.chosen, self.flags[chosen["device"]] = dict(chosen), flags

    def run(self):
        self.view.run()
        assert self.view._runs["runs"]

    def fresh(self):
        model = copy.deepcopy(self.traced)
        browser = Browser(view := explored(model, self.x.clone()))
        model.load_state_dict(self.model.state_dict())
        view.computation.set_parameter_name("input", self.name)
        for name, value in self.chosen.items():
            setattr(view, name, value)
        if flags := self.program[-1]:
            browser.ask(protocol.TryVariant(view.device, flags, ""))
        browser.type_pipeline(self.pipelines.get(self.program, ""))
        return browser

    def check(self):
        fresh, view = self.fresh(), self.view
        assert len(view._variants) == len(self.variants)
        for key in DOCUMENTS:
            assert self.browser.document(key) == fresh.document(key), key
        assert view._overview["summary"] == fresh.view._overview["summary"]
        if view._runs:
            fresh.view.run()
            assert without_times(view._runs) == without_times(fresh.view._runs)
            if "Eager" in (times := view._runs["runs"][0]["times"]):
                assert self.browser.document(["profile"])["seconds"] == times["Warm call"]
        for variant in view._variants:
            if variant["isShown"] and variant["verdict"] != "out of date":
                fresh.ask(protocol.TryVariant(*variant["typed"]))
                assert fresh.view._variants[-1]["verdict"] == variant["verdict"]
        fresh.view.close()


ACTIONS = [
    ("toggle", "device", "cpu", "vmvx"),
    ("toggle", "optimize", True, False),
    ("toggle", "disable", (), ("fuse-attention",)),
    ("change_a_weight",),
    *[("change_the_input",), ("trace_again",), ("run",)] * 2,
    ("rename",),
    ("edit", "cse"),
    ("edit", ""),
    ("steer", "--iree-opt-level=O1"),
    ("steer", ""),
    ("show_a_variant", 1),
]


@pytest.mark.long_cases("[1-4]")
@pytest.mark.parametrize("seed", range(5))
def test_no_sequence_of_actions_leaves_a_view_out_of_date(shell, seed):
    session, actions = Session(shell), ACTIONS * (2 if seed else 1)
    session.check()
    for name, *arguments in random.Random(seed).sample(actions, len(actions)):
        print(name, *arguments)  # a failure shows the sequence
        getattr(session, name)(*arguments)
        session.check()
    session.view.close()
