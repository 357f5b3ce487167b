import copy
import io
import subprocess
import sys

import pytest
import torch
import torch._lazy.ts_backend
from oracle import assert_close
from torch import nn
from torch.utils.checkpoint import checkpoint

import explorer
from explorer import lazy
from explorer.lowering import syntax

pytestmark = pytest.mark.usefixtures("lazy_cpu")

SECTIONS = [
    "JIT Graph:",
    "MLIR:",
    "Parameter names:",
    "Input/Output Alias Mapping:",
    "In Mark Step:",
]


def test_nothing_is_computed_before_a_step_or_a_read():
    x = torch.arange(4.0, device="lazy") * torch.tensor(2.0) + torch.ones(4)
    other = x.exp()
    assert (lazy.metrics().executions, lazy.get_latest_computation()) == (0, None)
    assert x.tolist() == [1, 3, 5, 7]
    text = lazy.get_latest_computation().debug_string()
    assert "aten::exp" not in text and "In Mark Step: false" in text
    torch._lazy.mark_step()
    assert_close(other.cpu(), torch.tensor([1.0, 3, 5, 7]).exp())
    assert lazy.metrics().executions == 2


def test_the_debug_string_has_the_reference_backends_sections():
    weight, x = torch.ones(3).to("lazy"), torch.ones(3).to("lazy")
    assert lazy.set_parameter_name(weight, "größe") and lazy.set_parameter_name(x, "input_x")
    weight.add_(x)
    lazy.mark_step()
    computation = lazy.get_latest_computation()
    text = computation.debug_string()
    assert [text.index(s) for s in SECTIONS] == sorted(text.index(s) for s in SECTIONS)
    assert "Parameter names:\n    größe\n    input_x\n" in text
    assert "Output: 0 -> Input param: 0\n" in text and text.endswith("In Mark Step: true\n")
    assert '"größe"' in computation.to_string() and "%input_x" in computation.to_string()
    assert syntax.parse(computation.to_string()).operation.verify()


def test_a_name_survives_steps_and_costs_no_compile():
    weight = torch.ones(5).to("lazy")
    seen = []
    for name in ("first", None, "second"):
        if name:
            lazy.set_parameter_name(weight, name)
        weight.mul_(2)
        lazy.mark_step()
        seen.append(lazy.get_latest_computation())
    assert [c.parameters[0].name for c in seen] == ["first", "first", "second"]
    assert lazy.metrics().cache_hits >= 2 and lazy.metrics().executions == 3
    seen[-1].set_parameter_name("second", "third")
    weight.mul_(2).sum().item()
    assert lazy.get_latest_computation().parameters[0].name == "third"


def test_only_device_data_takes_a_name():
    pending = torch.ones(2).to("lazy") + 1
    assert lazy.set_parameter_name(pending, "y") is False
    lazy.mark_step()
    assert lazy.set_parameter_name(pending, "y") is True
    with pytest.raises(explorer.ExplorerError, match="needs a lazy tensor"):
        lazy.set_parameter_name(torch.ones(2), "y")


def test_factories_and_seeds_match_eager():
    def make(device):
        torch.manual_seed(3)
        on = {"device": device}
        made = [torch.eye(2, **on), torch.linspace(0, 1, 3, **on), torch.full((2,), 7, **on)]
        made += [
            torch.randn(20, **on),
            torch.rand(2),
            torch.randperm(5, **on),
            torch.tensor([1, 2], **on),
        ]
        made += [torch.zeros_like(torch.ones(2), **on), nn.Linear(2, 2, **on).weight]
        return [x.detach().cpu() for x in (*made, nn.functional.dropout(made[3], 0.3))]

    assert_close(make("lazy"), make("cpu"))
    assert lazy.metrics().fallbacks == {}


def test_moving_keeps_ties_and_strides_and_takes_a_copy():
    model = nn.Sequential(nn.Embedding(3, 2), nn.Linear(2, 3))
    model[1].weight = model[0].weight
    assert model.to("lazy")[1].weight is model[0].weight
    assert model.to("cpu")[1].weight is model[0].weight
    source = torch.ones(2, 3).T
    moved = source.to("lazy")
    source.zero_()
    assert moved.stride() == source.stride() and moved.cpu().all()


def test_tensors_print_copy_and_save():
    x = torch.tensor([1.5, 2.0], device="lazy") * 2
    assert repr(x) == "tensor([3., 4.], device='lazy:0')" and f"{x[0]:.2f}" == "3.00"
    model, file = nn.Linear(2, 2).to("lazy"), io.BytesIO()
    twin = copy.deepcopy(model)
    torch.save(model.state_dict(), file)
    file.seek(0)
    assert isinstance(twin.weight, nn.Parameter)
    assert_close(torch.load(file)["weight"], twin.weight.detach().cpu())
    assert torch.tensor([x[0], x[1]]).tolist() == x.numpy().tolist() == [3, 4]


def test_after_a_bad_index_no_tensor_is_lost(device):
    lazy.initialize(device)
    table, weight = torch.eye(3).to("lazy"), torch.ones(3).to("lazy")
    kept = table * 2
    weight += 1
    row = table[torch.tensor([5]).to("lazy")]
    weight += row[0]
    with pytest.raises(IndexError, match=r"row = table\["):
        lazy.mark_step()
    lazy.mark_step()
    assert (kept.sum().item(), weight.tolist()) == (6, [2, 2, 2])
    with pytest.raises(IndexError):
        (row + 1).cpu()


def test_shutdown_undoes_everything_and_tensors_stay_readable():
    def patched():
        return nn.Module._apply, torch.autocast.__init__, torch._C._lazy._mark_step

    during, pending = patched(), torch.ones(2, device="lazy") + 1
    lazy.initialize()
    assert patched() == during
    lazy._shutdown()
    assert not set(patched()) & set(during)
    assert pending.tolist() == [2, 2]
    with pytest.raises(NotImplementedError):
        torch.ones(2, device="lazy")
    lazy._initialize()
    assert (pending + torch.ones(2, device="lazy")).tolist() == [3, 3]


def test_verbose_reports_the_life_of_the_backend(monkeypatch, capsys):
    lazy.shutdown()
    monkeypatch.setenv("VERBOSE", "1")
    lazy.initialize()
    lazy.set_parameter_name(x := torch.ones(2).to("lazy"), "input_x")
    (x + 1).cpu()
    lazy.shutdown()
    printed = capsys.readouterr().out
    assert all(word in printed for word in ("initialized", "input_x: f32[2]", "shut down"))


def test_importing_changes_nothing_and_another_backend_is_refused():
    script = """
import torch, torch._lazy.ts_backend
before = torch.nn.Module._apply, torch._C._lazy._mark_step
import explorer
from explorer import lazy
assert before == (torch.nn.Module._apply, torch._C._lazy._mark_step)
torch._lazy.ts_backend.init()
lazy.initialize()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "ExplorerError: The lazy device belongs to another backend" in done.stderr

    with pytest.raises(explorer.ExplorerError, match="belongs to explorer"):
        torch._lazy.ts_backend.init()


def test_op_by_op_runs_at_once_and_a_new_size_reuses_the_binaries():
    lazy.initialize(mode="op-by-op")
    eager = nn.Sequential(nn.Linear(5, 7), nn.Tanh())
    model = copy.deepcopy(eager).to("lazy")
    counts = []
    for size in (3, 4, 9):
        x = torch.randn(size, 5)
        before = lazy.metrics().executions
        loss = model(x.to("lazy")).square().mean()
        assert lazy.metrics().executions == before + 4
        model.zero_grad(), eager.zero_grad()
        loss.backward(), eager(x).square().mean().backward()
        counts.append(lazy.metrics().compiles)
        assert_close(model[0].weight.grad.cpu(), eager[0].weight.grad)
    assert counts[-1] == counts[0] and lazy.metrics().fallbacks == {}


def test_inference_mode_changes_no_value_that_leaves_the_device():
    x = torch.arange(4.0)
    on_device = x.to("lazy")
    ways = (
        *(torch.Tensor.cpu, lambda y: y.to("cpu", torch.float64), lambda y: y.to(x)),
        *(lambda y: y.type_as(x), lambda y: torch.as_tensor(y, device="cpu")),
        *(lambda y: torch.ones_like(y, device="cpu"), lambda y: y.new_full((2,), 3, device="cpu")),
        lambda y: torch.linspace(y[1], y[3], 3, device="cpu"),
    )
    with torch.inference_mode():
        inside = on_device * 2
        for way in ways:
            assert_close(way(inside), way(x * 2))
        assert_close((x.to("lazy") + 1).cpu(), x + 1)
    assert_close(inside.cpu(), x * 2)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoint_draws_the_same_dropout_again(use_reentrant):
    def gradient(device):
        torch.manual_seed(0)
        x = torch.linspace(-1, 1, 32).to(device).requires_grad_()
        y = checkpoint(lambda x: nn.functional.dropout(x).sin(), x, use_reentrant=use_reentrant)
        y.square().sum().backward()
        return x.grad.cpu()

    assert_close(gradient("lazy"), gradient("cpu"))
