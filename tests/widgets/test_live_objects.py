"""The widget beside cells that use the same model: neither may mislead or disturb the other."""

import contextlib
import operator
import random
import threading

import pytest
import torch
from torch import nn

import explorer
from explorer.widgets.frontend.protocol import GetDocument, Retrace

START = """
import explorer, torch
net, x = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.Dropout()).eval(), torch.ones(2, 3)
def step(x):
    return net(x)
view = explorer.explore({}); view.device = "vmvx"
view.run()
"""


def is_green(view):
    return any((run["agreement"] or {}).get("ok") for run in view._runs.get("runs", ()))


@pytest.mark.parametrize(
    ("subject", "change"),
    [
        ("net, x", "net.load_state_dict({k: v + 1 for k, v in net.state_dict().items()})"),
        ("net, x", "net[0].weight.data[0, 1] = 5"),
        ("net, x", "net.train()"),
        ("net, explorer.dynamic(x, 0)", "x.numpy()[1, 2] = 0"),
        ("step, x", "net[0] = torch.nn.Linear(3, 2)"),
        ("step, x", "net = torch.nn.Linear(3, 2)"),
    ],
)
def test_a_green_mark_goes_with_the_cell_that_changes_what_it_was_about(shell, subject, change):
    shell.run_cell(START.format(subject)).raise_error()
    view = shell.user_ns["view"]
    shell.run_cell("y = net(x); unrelated = torch.ones(3).add_(1)").raise_error()
    assert is_green(view)
    shell.run_cell(change).raise_error()
    assert not is_green(view)


def test_a_green_mark_goes_while_a_program_trains():
    x = torch.randn(4, 3)
    program = explorer.trace(nn.BatchNorm1d(3), x).compile("vmvx")
    view, gone = explorer.explore(program, x), threading.Event()
    view.run()
    assert is_green(view)
    view.observe(lambda _: gone.set(), "_runs")
    program(x)
    assert gone.wait(300) and not is_green(view)
    view.run()
    assert is_green(view)


@pytest.mark.parametrize("mode", ["", "eval"])
def test_a_click_never_touches_the_users_objects(mode):
    seen = []

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.calls = nn.BatchNorm1d(3), 0

        def forward(self, x):
            self.calls += 1
            y = self.norm(x)
            print(end=".")
            return y

    # Standard output is not copied, so it sees what a cell on another thread would.
    class Observer:
        def write(self, _):
            seen.append((model.training, model.calls, [*model.parameters(), *model.buffers()]))

    model = Net()
    view = explorer.explore(model, torch.randn(4, 3))
    view.device, own = "vmvx", [*model.parameters(), *model.buffers()]
    values = [x.clone() for x in own]
    with contextlib.redirect_stdout(Observer()):
        view._answer(Retrace([["5, 3", "float32"]], mode))
        view.run()
    assert is_green(view) and bool(view.computation.recording.writes) == (mode != "eval")
    assert seen and all(map(torch.equal, own, values))
    for is_training, calls, tensors in seen:
        assert is_training and calls == 0 and all(map(operator.is_, tensors, own))


def test_a_module_among_the_arguments_is_traced_again_and_run():
    net, x = nn.Linear(3, 2), torch.ones(2, 3)
    view = explorer.explore(lambda net, x: net(x), net, x)
    view.device = "vmvx"
    view._answer(Retrace([["2, 3", "float32"]], ""))
    view.run()
    assert is_green(view) and view.args[1] is x


@pytest.mark.parametrize("mode", [None, "", "eval"])
def test_a_run_names_what_has_changed_since_the_trace(mode):
    model = nn.Sequential(nn.Linear(3, 2), nn.LeakyReLU())
    view = explorer.explore(model, torch.ones(2, 3))
    view.device = "vmvx"

    def differences():
        view.run()
        return "" if is_green(view) else view._runs["runs"][0]["agreement"]["detail"]

    def trace_again():
        view._answer(Retrace([["2, 3", "float32"]], mode or ""))

    if mode is not None:
        trace_again()
    assert not differences()
    model[1].negative_slope = 0.5
    assert differences() == "It differs in self.1.negative_slope."
    trace_again()
    nn.init.ones_(model[0].bias)
    assert differences() == "It differs in 0.bias."
    with pytest.raises(explorer.ExplorerError, match="no longer the one"):
        view._answer(GetDocument(["graph", "torch", "light", {"overlay": "error"}]))
    trace_again()
    assert not differences()


def test_a_model_that_cannot_be_run_says_so_before_any_compile():
    view = explorer.explore(lambda x: x * random.random(), torch.ones(2))
    assert "cannot be run" in view._overview["refusal"] and not view._overview["canRun"]
    with pytest.raises(explorer.ExplorerError, match="cannot be run"):
        view.run()
    assert view._workload.programs == {}


CELL_WITH_CLICKS = """
import threading
waiting, replies, answered = threading.Event(), [], threading.Semaphore(0)
view.observe(lambda x: x.new.startswith("Waiting for the running") and waiting.set(), "_activity")
view.send = lambda reply, buffers: (replies.append(reply), answered.release())

def click(action, *values):
    request = {"id": action, "action": action, "values": values}
    threading.Thread(target=view._on_request, args=(None, request, [])).start()

click("RunOn", ["vmvx"])
assert waiting.wait(300)
click("Cancel")
assert answered.acquire(timeout=300) and answered.acquire(timeout=300)
waiting.clear()
click("Retrace", [["5, 3", "float32"]], "train")
assert waiting.wait(300) and view.args[0] is x
"""


def test_a_click_waits_for_the_running_cell_and_can_be_cancelled(shell):
    for cell in (START.format("net, x"), CELL_WITH_CLICKS):
        shell.run_cell(cell).raise_error()
    assert shell.user_ns["answered"].acquire(timeout=300)
    replies = {reply["id"]: reply for reply in shell.user_ns["replies"]}
    assert replies["RunOn"]["error"]["isCancellation"] and "error" not in replies["Retrace"]
    assert shell.user_ns["view"].args[0].shape == (5, 3) and not shell.user_ns["net"].training
