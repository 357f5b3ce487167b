"""Three calls of a program are three calls of the model, or a refusal that names the cause."""

import collections
import dataclasses
import functools
import itertools
import logging
import random
import time
import types

import numpy
import pytest
import torch
import transformers
from oracle import assert_close
from torch import nn

import explorer
from explorer.recording.state import Snapshot, private_copy
from explorer.recording.tracing.retracing.unknown import Observed, Unknown

INPUTS = [torch.tensor([1.0, -2.0]) * n for n in (1, 3, -2, 5, 7, 4)]


def module(forward, **attributes):
    """A maker of modules. An attribute that is a function is called for its first value."""

    def make():
        model = type("Model", (nn.Module,), {"forward": forward})()
        for name, value in attributes.items():
            setattr(model, name, value() if callable(value) else value)
        return model

    return make


class Drifting(nn.Module):
    def __init__(self):
        super().__init__()
        self.total = nn.Buffer(zeros())

    def forward(self, x):
        return self.total.add_(x) * 2


def zeros():
    return torch.zeros(2)


@dataclasses.dataclass(slots=True)
class Slotted:
    h: torch.Tensor


def rebuilds_list(self, x):
    self.h = [h + x * n for n, h in enumerate(self.h, 1)]
    return self.h[0] * self.h[1]


def rebuilds_deep(self, x):
    inner = self.state["a"][0]
    self.state = {"a": (types.SimpleNamespace(h=inner.h * 2 + x), "label")}
    return inner.h


def delays(self, x):
    self.window.append(x)
    return self.window[0] * 1


def sets_slot(self, x):
    self.holder.h = self.holder.h + x
    return self.holder.h


def stashes(self, x):
    self.last = x.exp()
    self.by_name["y"] = self.last.detach()
    return self.last


def logs(self, x):
    self.calls += 1
    self.history.append(x.sum())
    self.seen[self.label] += 1
    self.mean = x.mean() if self.mean is None else 0.9 * self.mean + x.mean()
    print(f"call {self.calls:3d}")
    return x * 2


def memoizes(self, x):
    if self.table is None:
        self.table = torch.arange(2.0).exp() * torch.tensor([2.0, 3.0])
    return x * self.table


def draws_for_nothing(self, x):
    self.request = random.random()
    self.started = time.perf_counter()
    return x * 2 if numpy.random.uniform() >= 0 else x


def seeds_itself(self, x):
    return x * numpy.random.default_rng(3).random() + random.Random(1).random()


def steps_a_gru(self, x):
    y, self.h = self.gru(x.view(1, 1, 2), self.h.detach())
    self.last = y
    return y[0]


def masks_and_stashes(self, x):
    self.last = x[x != 0] * 2
    return self.last.sum()


def descent_by_hand():
    w = torch.ones(2, requires_grad=True)

    def step(x):
        (x @ w).tanh().backward()
        w.data -= 0.1 * w.grad
        w.grad.zero_()
        return w.detach() * 1

    return step


def hooked():
    layer, seen = nn.Linear(2, 2), []
    layer.register_forward_hook(lambda module, inputs, output: seen.append(output))
    return lambda x: layer(x).exp() + seen[-1]


def closure():
    total = zeros()

    def step(x):
        nonlocal total
        total = total + x
        return total

    return step


def training(optimizer_type, warm=False, zero_grad=True, schedule=False, **options):
    def make():
        torch.manual_seed(0)
        model = nn.Linear(2, 2)
        optimizer = optimizer_type(model.parameters(), lr=0.1, **options)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 30) if schedule else None

        def step(x):
            if zero_grad:
                optimizer.zero_grad()
            loss = model(x).tanh().sum()
            loss.backward()
            optimizer.step()
            if scheduler:
                scheduler.step()
            return loss.detach()

        if warm:
            step(INPUTS[0])
        return step

    return make


SERVED = {
    "a rebuilt list": module(rebuilds_list, h=lambda: [zeros(), zeros()]),
    "rebuilt at depth": module(
        rebuilds_deep, state=lambda: {"a": (types.SimpleNamespace(h=zeros()), "label")}
    ),
    "a delay line": module(
        delays, window=lambda: collections.deque([zeros() + n for n in range(4)], 4)
    ),
    "slots": module(sets_slot, holder=lambda: Slotted(zeros())),
    "a stash": module(stashes, by_name=dict),
    "logs": module(logs, calls=0, history=list, seen=collections.Counter, label="a", mean=None),
    "a memo": module(memoizes, table=None),
    "unused draws": module(draws_for_nothing),
    "own seeds": module(seeds_itself),
    "a recurrent layer": module(
        steps_a_gru, gru=lambda: nn.GRU(2, 3), h=lambda: torch.ones(1, 1, 3)
    ),
    "a size from data": module(masks_and_stashes),
    "a closure": closure,
    "descent by hand": descent_by_hand,
    "a hook's latest": hooked,
    "a scripted module": lambda: torch.jit.script(nn.Sequential(Drifting())),
    "sgd": training(torch.optim.SGD),
    "momentum": training(torch.optim.SGD, warm=True, momentum=0.9),
    "accumulated gradients": training(torch.optim.SGD, warm=True, zero_grad=False),
    "spectral norm": lambda: nn.utils.spectral_norm(nn.Linear(2, 2)),
}


def made(make):
    torch.manual_seed(0)
    return make()


@pytest.mark.filterwarnings("ignore::explorer.errors.FallbackWarning")
@pytest.mark.parametrize("name", SERVED)
def test_each_call_gives_what_the_models_would(name):
    model, twin = made(SERVED[name]), made(SERVED[name])
    before = Snapshot({"model": model, "random": random, "numpy": numpy.random})
    program = explorer.trace(model, INPUTS[0]).compile("cpu")
    assert program.verify(INPUTS[0]).ok and not before.changes()
    assert_close([program(x) for x in INPUTS], [twin(x) for x in INPUTS])
    verification = program.verify(INPUTS[1])
    assert verification.ok and not verification.stale
    assert_close(model(INPUTS[0]), made(SERVED[name])(INPUTS[0]))


def starts_as_none(self, x):
    self.h = x if self.h is None else self.h + x
    return self.h * 2


def appends(self, x):
    self.last = x + 1
    self.past.append(x)
    return torch.stack(self.past).sum(0)


def grows(self, x):
    self.past = torch.cat([self.past, x])
    return self.past.sum()


def counts(self, x):
    self.calls += 1
    return x * self.calls


def warms_up(self, x):
    self.stats["calls"] += 1
    return x if self.stats["calls"] < 1000 else -x


def fills_up(self, x):
    self.past.append(x)
    return x if len(self.past) < 50 else -x


def shifts(self, x):
    y = x if self.c is None else x + self.c
    self.c, self.b, self.a = self.b, self.a, x
    return y


def delays_lazily(self, x):
    line = self.line or [torch.zeros(2) for _ in range(12)]
    self.line = [*line[1:], x]
    return x + line[0]


def counts_in_numpy(self, x):
    self.counts[0] += 1
    return x * float(self.counts[0] > 20)


def counts_on_its_class(self, x):
    type(self).calls = getattr(type(self), "calls", 0) + 1
    return x * (self.calls // 10)


def returns_its_counter(self, x):
    self.stats.calls += 1
    return x + 1, self.stats


def counts_on_a_tensor(self, x):
    self.scale.uses = getattr(self.scale, "uses", 0) + 1
    return x * self.scale.uses


CALLS = 0


def counts_globally(x):
    global CALLS
    CALLS += 1
    return x * (CALLS > 100)


REFUSED = {
    "self.h": module(starts_as_none, h=None),
    "self.past,": module(appends, past=list),
    "self.past": module(grows, past=zeros),
    "self.calls": module(counts, calls=0),
    "self.stats['calls']": module(warms_up, stats=lambda: {"calls": 0}),
    "changes self.past": module(fills_up, past=list),
    "self.a": module(shifts, a=None, b=None, c=None),
    "self.line": module(delays_lazily, line=None),
    "self.window": module(delays, window=lambda: collections.deque([zeros()] * 9, 9)),
    "self.counts": module(counts_in_numpy, counts=lambda: numpy.zeros(2)),
    "Model.calls": module(counts_on_its_class),
    "self.stats.calls": module(returns_its_counter, stats=lambda: types.SimpleNamespace(calls=0)),
    "self.scale.uses": module(counts_on_a_tensor, scale=zeros),
    "CALLS": lambda: counts_globally,
    "model.bias.grad": training(torch.optim.SGD, zero_grad=False),
    "optimizer.state,": training(torch.optim.SGD, momentum=0.9),
    "['step']": training(torch.optim.RAdam, warm=True),
    "changes scheduler.": training(torch.optim.SGD, schedule=True),
}


def test_pytorch_never_takes_the_stand_in_for_unknown_state_for_a_tensor():
    """Its C++ would read the stand-in's memory as a tensor's, and crash."""
    unknown = Unknown("self.h", torch.ones(2))
    with pytest.raises(TypeError, match="must be Tensor"):
        torch.relu(unknown)
    with pytest.raises(Observed):
        explorer.trace(lambda x: torch.add(x, unknown), INPUTS[0])


@pytest.mark.parametrize("attribute", REFUSED)
def test_state_that_no_graph_can_follow_is_named_at_the_second_call(attribute):
    model, x = made(REFUSED[attribute]), INPUTS[0]
    before = Snapshot({"model": model})
    computation = explorer.trace(model, x)
    assert not before.changes() and "<svg" in computation.draw().to_svg()
    program = computation.compile("cpu")
    verification = program.verify(x)
    assert verification.ok and "one call only" in str(verification) and not before.changes()
    program(x)
    for again in (program, program.verify):
        with pytest.raises(explorer.GuardError, match="one call only") as refusal:
            again(x)
        assert attribute in str(refusal.value)


@pytest.mark.parametrize(
    "make",
    [
        itertools.count,
        lambda: itertools.cycle([1, 1, 2]),
        lambda: iter([1, 2, 3]),
        lambda: (n * n for n in range(5)),
        lambda: iter(torch.utils.data.DataLoader(torch.arange(5))),
    ],
)
def test_an_iterator_is_refused_and_loses_no_item(make):
    numbers = make()
    program = explorer.trace(lambda x: x * next(numbers), INPUTS[0]).compile("cpu")
    assert list(itertools.islice(numbers, 3)) == list(itertools.islice(make(), 3))
    with pytest.raises(explorer.ExplorerError, match="next item from numbers"):
        program(INPUTS[0])


def test_state_in_memory_that_numpy_shares_is_refused():
    array = numpy.zeros(2, "f4")
    tensor = torch.from_numpy(array)
    for step in (lambda x: torch.from_numpy(array).add_(x), lambda x: (array.fill(1), x + tensor)):
        with pytest.raises(explorer.ExplorerError, match="NumPy array array"):
            explorer.trace(step, INPUTS[0]).compile("cpu")(INPUTS[0])
        assert not array.any()


OWN_RANDOM, OWN_NUMPY = random.Random(0), numpy.random.default_rng(0)
DRAWS = {
    "random": lambda x: x + random.random(),
    "numpy.random": lambda x: x + torch.from_numpy(numpy.random.rand(2)).float(),
    "from random,": lambda x: -x if random.random() > 0.999 else x,
    "OWN_RANDOM": lambda x: x * OWN_RANDOM.choice([1, 1, 1, 2]),
    "OWN_NUMPY": lambda x: sum(x for n in range(3) if OWN_NUMPY.random() >= 0.001 * n),
    "default_rng": lambda x: x + numpy.random.default_rng().normal(),
    "perf_counter": lambda x: x + time.perf_counter(),
}


@pytest.mark.parametrize("source", DRAWS)
def test_draws_from_python_that_reach_the_graph_are_refused(source, tmp_path):
    def states():
        own = OWN_RANDOM.getstate(), OWN_NUMPY.bit_generator.state
        return random.getstate(), numpy.random.get_state()[1:3], own

    before = repr(states())
    program = explorer.trace(DRAWS[source], INPUTS[0]).compile("cpu")
    assert repr(states()) == before
    for use in (program, program.verify, lambda x: program.save(tmp_path / "saved")):
        with pytest.raises(explorer.ExplorerError, match=r"torch\.rand") as refusal:
            use(INPUTS[0])
        assert source in str(refusal.value)


def test_prints_and_python_ops_happen_once_in_a_trace(capsys):
    seen = logging.getLogger("seen")

    @explorer.python_op
    def noisy(x):
        seen.handlers.append(None)
        return x + 1

    def forward(self, x):
        print("forward")
        self.last = noisy(x)
        return self.last

    try:
        program = explorer.trace(module(forward)(), INPUTS[0]).compile("cpu")
        assert (capsys.readouterr().out, len(seen.handlers)) == ("forward\n", 1)
        assert_close([program(x) for x in INPUTS], [x + 1 for x in INPUTS])
    finally:
        seen.handlers.clear()


# Arguments


def nested_state():
    deep = types.SimpleNamespace(h=zeros())
    for _ in range(9):
        deep = types.SimpleNamespace(inner=deep)
    return {"h": zeros(), "list": [zeros(), zeros()], "deep": deep, "slots": Slotted(zeros())}


def innermost(holder):
    return innermost(holder.inner) if hasattr(holder, "inner") else holder


def updates_everything(x, state):
    state["h"] = state["h"] + x
    state["list"].append(state["list"].pop(0).add_(x) * 2)
    innermost(state["deep"]).h = innermost(state["deep"]).h - state["h"]
    state["slots"].h = state["slots"].h * 2 + x
    return state["h"].sum(), state


def flattened(state):
    return state["h"], state["list"], innermost(state["deep"]).h, state["slots"].h


def test_changes_to_an_argument_reach_the_callers_objects(device):
    example, ours, theirs = nested_state(), nested_state(), nested_state()
    program = explorer.trace(updates_everything, INPUTS[0], example).compile(device)
    assert_close(flattened(example), flattened(theirs))
    inner = ours["list"]
    for x in INPUTS:
        assert program.verify(x, ours).ok
        total, returned = program(x, ours)
        assert returned is ours and ours["list"] is inner
        assert_close(total, updates_everything(x, theirs)[0])
        assert_close(flattened(ours), flattened(theirs))


def test_an_argument_that_has_moved_on_is_guarded():
    def step(x, stats):
        stats.calls += 1
        stats.names.add("x")
        return x * stats.calls

    def fresh():
        return types.SimpleNamespace(calls=0, names=set())

    example, stats = fresh(), fresh()
    program = explorer.trace(step, INPUTS[0], example).compile("cpu")
    assert example == fresh()
    assert_close(program(INPUTS[1], stats), INPUTS[1])
    assert (stats.calls, stats.names) == (1, {"x"})
    with pytest.raises(explorer.GuardError, match=r"stats\.(calls|names)"):
        program(INPUTS[1], stats)


def test_a_setting_deep_in_an_argument_is_guarded():
    config = types.SimpleNamespace(inner=types.SimpleNamespace(scales=[2]))
    program = explorer.trace(lambda x, c: x * c.inner.scales[0], INPUTS[0], config).compile("cpu")
    config.inner.scales[0] = 3
    with pytest.raises(explorer.GuardError, match=r"c\.inner\.scales\[0\]"):
        program(INPUTS[0], config)


def test_a_changed_argument_that_is_reached_twice_is_refused():
    def step(a, b):
        a["h"] = a["h"] + 1
        return b["h"] * 2

    one, two = {"h": zeros()}, {"h": zeros()}
    with pytest.raises(explorer.ExplorerError, match="changes a, which"):
        explorer.trace(step, one, one).compile("cpu")(one, one)
    with pytest.raises(explorer.ExplorerError, match="changes a, which"):
        explorer.trace(lambda a: step(a, one), one).compile("cpu")(one)
    with pytest.raises(explorer.GuardError, match="passes that object twice"):
        explorer.trace(step, one, two).compile("cpu")(one, one)
    assert not one["h"].any()


def test_the_gradient_of_an_argument_accumulates():
    def descend(w, clears=False):
        if clears:
            w.grad = None
        w.square().sum().backward()
        return w.grad * 1

    ours, theirs = (INPUTS[0].clone().requires_grad_() for _ in range(2))
    first = explorer.trace(descend, ours).compile("cpu")
    assert ours.grad is None
    assert_close((first(ours), ours.grad), (descend(theirs), theirs.grad))
    with pytest.raises(explorer.GuardError, match=r"w\.grad: expected None"):
        first(ours)
    for clears in (False, True):
        program = explorer.trace(descend, ours, clears).compile("cpu")
        for _ in range(2):
            assert program.verify(ours, clears).ok
            assert_close((program(ours, clears), ours.grad), (descend(theirs, clears), theirs.grad))


def test_a_cache_is_filled_and_extended_as_in_eager():
    config = transformers.GPT2Config(n_layer=2, n_head=2, n_embd=8, vocab_size=20)
    model = transformers.GPT2LMHeadModel(config).eval()
    prompt, token = torch.tensor([[3, 1, 4]]), torch.tensor([[5]])
    ours, theirs = (transformers.DynamicCache(config=config) for _ in range(2))
    for ids in (prompt, token):
        example = private_copy(ours)
        program = explorer.trace(model, ids, past_key_values=example).compile("cpu")
        assert program.verify(ids, past_key_values=ours).ok
        actual = program(ids, past_key_values=ours)
        assert actual.past_key_values is ours
        assert_close(actual.logits, model(ids, past_key_values=theirs).logits)
        assert_close(ours.layers[1].values, theirs.layers[1].values)
    with pytest.raises(explorer.GuardError, match=r"past_key_values\.layers\[0\]\.keys"):
        program(token, past_key_values=ours)


# Copies


def test_a_private_copy_shares_nothing_that_a_trace_or_a_mode_changes():
    model, seen = nn.Sequential(nn.Linear(2, 2), nn.Dropout()), []
    model[0].register_forward_hook(lambda *call: seen.append(call[2]))
    twin, twin_seen, bound = private_copy((model, seen, functools.partial(model.forward)))
    twin.eval()
    assert_close(bound(INPUTS[0]), twin_seen[0])
    assert model[1].training and seen == [] and twin[0].weight is not model[0].weight
