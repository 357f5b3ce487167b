import copy
import functools

import pytest
import torch
from oracle import assert_close
from torch import nn, optim

import explorer
from explorer import lazy

OPTIMIZERS = {
    "sgd": functools.partial(optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.01, nesterov=True),
    "adam": functools.partial(optim.Adam, lr=0.01),
    "adamw-foreach": functools.partial(optim.AdamW, lr=0.01, foreach=True),
}


def classifier():
    layers = nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.2)
    return nn.Sequential(*layers, nn.Linear(8, 3))


def train(model, make_optimizer, device, after_step):
    torch.manual_seed(1)
    optimizer = make_optimizer(model.to(device).parameters())
    scheduler = optim.lr_scheduler.StepLR(optimizer, 4, 0.7)
    losses = []
    for _ in range(20):
        x = torch.randn(32, 4)
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x.to(device)), x[:, :3].argmax(1).to(device))
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        after_step()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize(
    ("name", "on"), [*((name, "cpu") for name in OPTIMIZERS), ("sgd", "vulkan")]
)
@pytest.mark.long_cases("adam-|vulkan")
def test_training_follows_eager_and_stops_compiling(name, on, lazy_cpu):
    lazy.initialize(on)
    model, counts = classifier(), []

    def step():
        torch._lazy.mark_step()
        counts.append(lazy.metrics())

    expected = train(copy.deepcopy(model), OPTIMIZERS[name], "cpu", lambda: None)
    assert_close(train(model, OPTIMIZERS[name], "lazy", step), expected, atol=1e-4, rtol=0)
    assert expected[-1] < expected[0]
    assert counts[-1].compiles == counts[1].compiles <= 2
    assert (counts[-1].executions, counts[-1].fallbacks) == (20, {})
    ops = lazy.get_latest_computation().graph.ops
    assert {op.source.phase for op in ops} == {"forward", "backward", "optimizer"}


def test_a_number_or_a_slice_that_changes_becomes_an_input(lazy_cpu):
    data = torch.arange(40.0).view(20, 2)
    moved = data.to("lazy")
    for i in range(6):
        assert_close(
            (moved[3 * i : 3 * i + 3] * (i / 4) + moved[i]).cpu(),
            data[3 * i : 3 * i + 3] * (i / 4) + data[i],
        )
    assert lazy.metrics().compiles <= 2


@pytest.mark.long_cases("vulkan")
def test_a_traced_step_trains_its_own_weights_and_ties_backward_to_forward(device):
    layers = (
        nn.Conv2d(1, 2, 3, 2, 1),
        nn.BatchNorm2d(2),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(8, 1),
    )
    model, x = nn.Sequential(*layers), torch.randn(4, 1, 8, 8)
    optimizer = optim.SGD(model.parameters(), lr=0.02)

    def step(x):
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    computation = explorer.trace(step, x)
    sources = {op.name: op.source for op in computation.graph.ops}
    backward = sources["aten.convolution_backward"]
    assert (backward.phase, backward.module, backward.code) == (
        "backward",
        "0",
        "loss = model(x).square().mean()",
    )
    assert (sources["aten.add.Tensor"].phase, sources["aten.add.Tensor"].code) == (
        "optimizer",
        "optimizer.step()",
    )
    program = computation.compile(device, strict=True)
    assert_close([program(x) for _ in range(4)], [step(x) for _ in range(4)])


def test_a_first_adam_step_is_not_passed_off_as_the_second():
    weight = nn.Parameter(torch.ones(2))
    optimizer = optim.Adam([weight])
    program = explorer.trace(lambda: (weight.sum().backward(), optimizer.step())).compile()
    assert not optimizer.state
    program()
    with pytest.raises(explorer.GuardError, match="no state yet"):
        program()


@pytest.mark.parametrize("on", ["cpu", pytest.param("vulkan", marks=pytest.mark.long)])
def test_a_traced_adam_step_serves_every_call(on):
    makers = [
        functools.partial(optim.Adam, amsgrad=True, weight_decay=0.1, maximize=True),
        functools.partial(optim.AdamW, foreach=True, betas=(0.0, 0.99999)),
        functools.partial(optim.AdamW, fused=True),
    ]
    weights, x = [nn.Parameter(torch.randn(3)) for _ in makers], torch.randn(3)
    optimizers = [make([weight], lr=0.1) for make, weight in zip(makers, weights, strict=True)]

    def step(x):
        sum((weight * x).sin().sum() for weight in weights).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        return torch.stack(weights).detach()

    step(x)
    program = explorer.trace(step, x).compile(on, strict=True)
    assert program.verify(x).ok
    assert_close([program(x) for _ in range(12)], [step(x) for _ in range(12)], atol=1e-5, rtol=0)
