import copy
import inspect
import subprocess
import sys

import pytest
import torch
from oracle import assert_close
from torch import nn

import explorer


def compiled(model, **options):
    return torch.compile(model, backend="explorer", options=options)


def mlp():
    return nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3))


def test_it_is_found_with_no_import():
    code = "import torch; assert torch.compile(torch.neg, backend='explorer')(torch.ones(1)) == -1"
    subprocess.run([sys.executable, "-c", code], check=True)


@torch.no_grad()
@pytest.mark.long_cases("vulkan")
def test_new_sizes_share_a_graph_and_new_weights_are_read(device):
    model = mlp().eval()
    fast = compiled(model, device=device)
    for batch in (2, 3, 7, 12):
        model[0].weight.data.mul_(1.5)
        x = torch.randn(batch, 6)
        assert_close(fast(x), model(x))
    history = explorer.dynamo.history()
    assert [bool(step.changes) for step in history] == [True, True, False, False]
    assert "size mismatch" in history[1].changes[0]
    assert not explorer.dynamo.metrics().fallbacks


def test_a_graph_break_and_a_side_effect_are_shown_at_their_line():
    seen = []

    def function(x):
        seen.append(len(seen))
        y = x.sin()
        if y.sum() > 0:
            return y * 2
        return y - 1

    fast = compiled(function)
    assert_close(
        [fast(x) for x in (torch.ones(3), -torch.ones(3))],
        [2 * torch.ones(3).sin(), -torch.ones(3).sin() - 1],
    )
    assert seen == [0, 1]
    first = explorer.dynamo.history()[0]
    assert (first.cut, first.source.code) == ("graph break", "if y.sum() > 0:")
    view = explorer.explore(explorer.dynamo)
    row = view._history["rows"][0]
    assert "branches on a tensor's value" in row["reason"] and first.source.place in row["cause"]
    assert view.computation.graph.ops and view.computation.draw().nodes
    view.close()


def test_ten_optimizer_steps_on_batches_of_three_sizes_match_eager():
    models = [ours := mlp(), copy.deepcopy(ours)]
    batches = [(torch.randn(n, 6), torch.randint(3, (n,))) for n in (4, 9, 6) * 4][:10]
    losses = []
    for model, forward in zip(models, (compiled(ours), models[1]), strict=True):
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        for x, y in batches:
            optimizer.zero_grad()
            (loss := nn.functional.cross_entropy(forward(x), y)).backward()
            optimizer.step()
            losses.append(loss.detach())
    assert_close(losses[:10], losses[10:])
    assert_close(*(model.state_dict() for model in models))
    assert sum(bool(step.changes) for step in explorer.dynamo.history()) == 4


def test_the_backward_graph_links_to_the_forward_line():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(3, 3)

        def forward(self, x):
            y = self.layer(x)
            return y.sigmoid()

    compiled(Net())(torch.randn(2, 3)).sum().backward()
    ops = {op.name: op.source for op in explorer.dynamo.get_latest_computation().graph.ops}
    assert {source.phase for source in ops.values()} == {"backward"}
    assert ops["aten.mm"].module == "layer" and ops["aten.mm"].code == "y = self.layer(x)"
    assert all(frame.is_witnessed for source in ops.values() for frame in source.stack)
    assert inspect.getsourcelines(Net.forward)[1] + 2 in {x.line for x in ops.values()}


def test_views_and_writes_are_the_callers_own():
    def function(x, y):
        x[0] += y
        return x.t(), (x * 2).t()

    ours, theirs = torch.ones(2, 3), torch.ones(2, 3)
    results = compiled(function)(ours, torch.ones(3))
    assert_close((results, ours), (function(theirs, torch.ones(3)), theirs), check_stride=True)
    assert results[0].data_ptr() == ours.data_ptr()


def test_trace_takes_the_module_inside_a_compiled_one():
    model, x = mlp().eval(), torch.randn(2, 6)
    found, wanted = (explorer.trace(each, x) for each in (compiled(model), model))
    assert found.to_string() == wanted.to_string()
    assert not explorer.dynamo.history()


def test_an_unknown_option_is_named():
    with pytest.raises(Exception, match=r"no option 'devise'.*Did you mean 'device'"):
        compiled(torch.neg, devise="cpu")(torch.ones(1))
