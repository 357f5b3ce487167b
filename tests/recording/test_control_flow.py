"""`torch.cond`, `torch.while_loop`, `torch.func` and lazy layers."""

import torch
from oracle import assert_close, assert_like_eager
from torch import func, nn

import explorer


class EarlyExit(nn.Module):
    def __init__(self):
        super().__init__()
        self.small, self.large = nn.Linear(3, 3), nn.Sequential(nn.Linear(3, 3), nn.Tanh())

    def forward(self, x):
        return torch.cond(x.sum() > 0, lambda x: self.small(x), lambda x: self.large(x) * 2, (x,))


def test_both_branches_are_compiled_drawn_and_saved(device, tmp_path):
    model, x = EarlyExit(), torch.rand(2, 3)
    computation = explorer.trace(model, x)
    program = computation.compile(device, strict=True)
    program.save(tmp_path / "saved")
    for each in (program, explorer.load(tmp_path / "saved")):
        assert_close([each(x), each(-x)], [model(x), model(-x)])
    assert (
        "torch.prim.If" in computation.to_string()
        and "scf.if" in program.stages["linalg"].op_counts
    )
    assert {"then", "else"} <= {cluster.label for cluster in computation.draw().clusters}
    assert {"small", "large.0"} <= {x for dispatch in program.dispatches for x in dispatch.modules}


def test_only_the_branch_that_is_taken_gives_a_gradient():
    def step(x):
        y = torch.cond(x.sum() > 0, lambda x: x.log(), lambda x: x.sin(), (x * 2,))
        return torch.autograd.grad(y.sum(), x)

    x = torch.rand(3).requires_grad_()
    program, negative = explorer.trace(step, x).compile("cpu"), (-x).detach().requires_grad_()
    assert_close([program(x), program(negative)], [(1 / x,), (2 * (2 * negative).cos(),)])


def test_a_loop_turns_as_often_as_its_data_says(device):
    def loop(x, rows):
        start = torch.tensor(0), x
        return torch.while_loop(
            lambda i, x: (i < 5) & (x.sum() < 1e3), lambda i, x: (i + 1, x * 2 + rows.sum(0)), start
        )

    x, rows = torch.ones(3), torch.rand(6, 3)
    program = explorer.trace(loop, x, rows).compile(device, strict=True)
    for scale, turns in ((1, 5), (100, 2), (1e4, 0)):
        expected = x * scale
        for _ in range(turns):
            expected = expected * 2 + rows.sum(0)
        assert_close(program(x * scale, rows), (torch.tensor(turns), expected))
    assert {"while", "do"} <= {cluster.label for cluster in program.draw().clusters}


def test_a_loop_may_start_from_computed_values():
    def loop(x):
        start = x.abs(), x + 1
        return torch.while_loop(lambda y, z: y.sum() < 500, lambda y, z: (y * 2, z + y), start)

    assert_like_eager(loop, torch.randn(4, 4))


class Clipped(torch.autograd.Function):
    generate_vmap_rule = True
    forward = staticmethod(lambda x: x * 3)
    setup_context = staticmethod(lambda context, inputs, output: None)
    backward = staticmethod(lambda context, gradient: gradient.clamp(-0.1, 0.1))


def test_transforms_give_eagers_results():
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))

    def transformed(x):
        weights = dict(model.named_parameters())
        gradients = func.grad(lambda w: func.functional_call(model, w, x).sum())(weights)
        per_sample = func.vmap(func.grad(lambda row: Clipped.apply(row).square().sum()))(x)
        return gradients, per_sample, func.jacrev(model)(x[0]), func.jvp(model, (x,), (x * 2,))

    assert_like_eager(transformed, torch.randn(5, 3))


def test_lazy_layers_get_the_weights_that_their_first_call_would_give():
    model, twin = (nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d()).eval() for _ in range(2))
    x = torch.randn(2, 3)
    torch.manual_seed(1)
    program = explorer.trace(model, x).compile("cpu")
    torch.manual_seed(1)
    assert_close(program(x), twin(x))


def test_a_loop_is_profiled():
    def halved(x):
        return torch.while_loop(lambda x: x.max() > 1, lambda x: (x / 2,), (x,))[0]

    assert explorer.trace(halved, torch.ones(3)).compile("cpu").profile(torch.ones(3) * 8).eager > 0
