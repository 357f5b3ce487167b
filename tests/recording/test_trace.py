import collections
import copy
import dataclasses
import inspect
import queue
import threading

import numpy
import pytest
import torch
import transformers
from oracle import assert_close, assert_like_eager
from torch import nn
from torch.utils.checkpoint import checkpoint

import explorer
from explorer import lazy
from explorer.lowering import syntax


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout(0.5))
        self.scale = torch.full((3,), 2.0)

    def forward(self, x, shift=None):
        h = self.layers(x)
        return h * self.scale + shift["by"][0]


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(i for i, line in enumerate(lines) if text in line)


def names(computation):
    return [parameter.name for parameter in computation.parameters]


def test_the_model_its_inputs_and_the_random_state_are_left_alone():
    model, x = Block().train(), torch.randn(4, 3)
    state, given, random_state = copy.deepcopy(model.state_dict()), x.clone(), torch.get_rng_state()
    explorer.trace(lambda x: model(x.add_(1), shift={"by": [x]}).sum().backward(), x)
    assert_close((model.state_dict(), x, torch.get_rng_state()), (state, given, random_state))
    assert all(type(p) is nn.Parameter and p.grad is None for p in model.parameters())


def test_weights_and_inputs_are_named():
    computation = explorer.trace(Block().eval(), torch.ones(4, 3), shift={"by": [torch.ones(3)]})
    assert names(computation)[:2] == ["x", "shift.by.0"]
    assert {"layers.0.weight", "layers.1.running_var", "scale"} <= set(names(computation))
    assert computation.parameters[0].shape == (4, 3)


def test_each_op_knows_its_line_and_module():
    graph = explorer.trace(Block().eval(), torch.ones(4, 3), shift={"by": [1]}).graph
    sources = {op.name: (op.source.file, op.source.line, op.source.module) for op in graph.ops}
    assert sources["aten.addmm"] == (__file__, line_of(Block.forward, "self.layers"), "layers.0")
    assert sources["aten.mul.Tensor"] == (__file__, line_of(Block.forward, "return"), "")


@pytest.mark.parametrize("name", ["重み", 'a"b\\c', "<b>&", "line\nbreak", "0", "int1", "🙂 x"])
def test_any_name_gives_mlir_that_parses_and_keeps_it(name):
    computation = explorer.trace(torch.add, torch.ones(2), torch.ones(2))
    computation.set_parameter_name("input0", name)
    text = computation.to_string()
    function = syntax.parse(text).body.operations[0]
    assert f"%{name}:" in text or function.arg_attrs[0]["explorer.name"].value == name


def test_bad_renames_are_refused():
    computation = explorer.trace(lambda a, b: a + b, torch.ones(2), torch.ones(2))
    for old, new, message in [
        ("a", "b", "already named"),
        ("c", "d", "No parameter"),
        ("a", " ", "blank"),
    ]:
        with pytest.raises(explorer.ExplorerError, match=message):
            computation.set_parameter_name(old, new)
    assert names(computation) == ["a", "b"]


def test_an_exception_keeps_its_type_and_traceback():
    def broken(x):
        y = x + 1
        raise KeyError(y.shape)

    with pytest.raises(KeyError) as caught:
        explorer.trace(broken, torch.ones(2))
    assert caught.traceback[-1].name == "broken"
    assert [op.name for op in caught.value.partial_recording.graph.ops] == ["aten.add.Tensor"]


def test_a_shape_error_is_eagers():
    with pytest.raises(RuntimeError, match=r"shapes cannot be multiplied \(2x4 and 3x3\)"):
        explorer.trace(nn.Linear(3, 3), torch.ones(2, 4))


def test_nested_inputs_and_outputs_keep_their_types():
    @dataclasses.dataclass
    class Batch:
        values: torch.Tensor
        label: str

    Pair = collections.namedtuple("Pair", "first second")

    def model(batch, *rest, factor):
        return Pair(Batch(batch.values * factor, batch.label), [rest[0][1] + 1, None, 3])

    args = Batch(torch.randn(2), "a"), (0, numpy.arange(3))
    result = explorer.trace(model, *args, factor=2.0).compile()(*args, factor=2.0)
    assert (type(result), type(result.first), result.first.label) == (Pair, Batch, "a")
    assert_close(
        (result.first.values, result.second), (args[0].values * 2, [torch.arange(1, 4), None, 3])
    )


def test_weights_are_a_snapshot_and_tracing_again_hits_the_cache():
    model, x = nn.Linear(3, 5), torch.randn(2, 3)
    program, before = explorer.trace(model, x).compile(), model(x)
    model.weight.data.mul_(2)
    again = explorer.trace(model, x).compile()
    assert_close((program(x), again(x)), (before, model(x)))
    assert again.plan.compiled[0].binary.seconds == 0
    assert program(x).grad_fn is None


def test_an_attribute_that_is_rebound_is_state():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.total = torch.zeros(2)

        def forward(self, x):
            self.total = self.total + x
            return self.total

    model, x = Counter(), torch.ones(2)
    program = explorer.trace(model, x).compile()
    assert [program(x).tolist() for _ in range(3)] == [[1, 1], [2, 2], [3, 3]]
    assert type(model.total) is torch.Tensor and not model.total.any()


def test_a_tensor_that_outlives_its_trace_can_be_read():
    kept = queue.SimpleQueue()  # a list would be put back as it was
    explorer.trace(lambda x: kept.put(x * 2), torch.ones(2))
    assert (kept.get() + 1).tolist() == [3, 3]


def test_inputs_that_share_memory_see_each_others_writes():
    def model(whole, row):
        row.mul_(2)
        whole.add_(1)
        return whole.sum(), row + 0

    x = torch.randn(3, 2)
    ours, eagers = x.clone(), x.clone()
    program = explorer.trace(model, x, x[1]).compile()
    assert_close((program(ours, ours[1]), ours), (model(eagers, eagers[1]), eagers))
    with pytest.raises(explorer.GuardError, match="overlap"):
        program(ours, ours[2])


def test_dropout_is_drawn_afresh_and_a_seed_gives_eagers_mask(device):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.5)), torch.randn(4, 8)
    program = assert_like_eager(model, x, device=device)
    assert not torch.equal(program(x), program(x))


def test_random_ops_follow_eagers_order():
    def model(x):
        torch.rand(3)
        noise = torch.randn_like(x.T).T + torch.randint(9, x.shape) + torch.randperm(3)
        return (
            noise,
            torch.bernoulli(x.sigmoid()),
            torch.normal(x, 2.0),
            x.softmax(1).multinomial(2),
        )

    assert_like_eager(model, torch.randn(20, 3))


def test_seeding_inside_the_model_is_repeated_on_each_call():
    def model(x):
        own = torch.Generator().manual_seed(5)
        torch.manual_seed(0)
        return x + torch.rand(3) + torch.rand(3, generator=own)

    torch.manual_seed(0)
    program = explorer.trace(model, torch.ones(3)).compile()
    assert_close([program(torch.ones(3)) for _ in range(2)], [model(torch.ones(3))] * 2)


def test_a_generator_that_lives_on_is_drawn_from_afresh():
    generator = torch.Generator().manual_seed(5)
    program = explorer.trace(lambda: torch.rand(3, generator=generator)).compile()
    assert_close(
        torch.cat([program(), program()]), torch.rand(6, generator=generator.manual_seed(5))
    )


def test_checkpointing_replays_its_dropout():
    def model(x):
        x = x.detach().requires_grad_()
        y = checkpoint(
            lambda x: nn.functional.dropout(x.exp(), 0.5).square(), x, use_reentrant=False
        )
        return torch.autograd.grad(y.sum(), x), torch.rand(2)

    assert_like_eager(model, torch.randn(16))


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_tracing_inside_a_mode(mode):
    model, x = (
        nn.Sequential(nn.Linear(4, 4), nn.Flatten(0), nn.ReLU(inplace=True)),
        torch.randn(2, 4),
    )
    with mode():
        program = assert_like_eager(model, x)
        assert program.verify(x).ok
    assert program.verify(x).ok


def test_a_packed_sequence():
    lstm = nn.LSTM(2, 3)

    def model(x):
        packed = nn.utils.rnn.pack_padded_sequence(x, [1, 3], enforce_sorted=False)
        return nn.utils.rnn.pad_packed_sequence(lstm(packed)[0])

    assert_like_eager(model, torch.randn(3, 2, 2))


def test_a_lazy_model_is_traced_without_touching_the_device(lazy_cpu):
    model, x = nn.Linear(3, 5), torch.randn(2, 3)
    expected = model(x * 2)
    pending = x.to("lazy") * 2
    program = explorer.trace(model.to("lazy"), pending).compile()
    assert (lazy.metrics().executions, lazy.get_latest_computation()) == (0, None)
    assert_close(program(x * 2), expected)


def test_a_meta_model_is_traced_but_cannot_run():
    config = transformers.LlamaConfig(num_hidden_layers=1)
    with torch.device("meta"):
        model = transformers.LlamaModel(config)
    assert "[4096,11008]" in explorer.trace(model, torch.tensor([[1, 2, 3]])).to_string()
    small = nn.Linear(3, 5, device="meta")
    with pytest.raises(explorer.ExplorerError, match="meta device"):
        explorer.trace(small, torch.ones(2, 3)).compile()(torch.ones(2, 3))


def test_two_threads_trace_one_model_at_once():
    meeting, linear, counts = threading.Barrier(2, timeout=60), nn.Linear(2, 2), {}

    def work(depth):
        def model(x):
            meeting.wait()
            for _ in range(depth):
                x = linear(x)
            meeting.wait()
            return x

        counts[depth] = explorer.trace(model, torch.ones(1, 2)).to_string().count("aten.addmm")

    before = torch.get_rng_state()
    threads = [threading.Thread(target=work, args=(depth,)) for depth in (2, 5)]
    for act in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            act(thread)
    assert counts == {2: 2, 5: 5} and torch.equal(before, torch.get_rng_state())


def test_tracing_a_result_instead_of_a_model_says_so():
    with pytest.raises(explorer.ExplorerError, match=r"not trace\(model\(x\)\)"):
        explorer.trace(torch.ones(2))


def test_a_module_that_is_called_from_several_places_is_located_at_each():
    class Twice(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = (torch.nn.Sequential(torch.nn.ReLU()) for _ in range(2))

        def forward(self, x):
            for layer in (self.a, self.b, self.a):
                x = layer(x)
            return self.a(x).neg()

    ops = explorer.trace(Twice(), torch.ones(2)).graph.ops
    assert [(op.source.module, op.source.code) for op in ops] == [
        *((path, "x = layer(x)") for path in ("a.0", "b.0", "a.0")),
        *((path, "return self.a(x).neg()") for path in ("a.0", "")),
    ]
