"""Small programs prompted by public bug reports, each named above its case.

A case builds (model, arguments) afresh, since some change their own state.
"""

import torch
import torch.nn.functional as F
from torch import nn

CASES = {}


def case(build):
    CASES[build.__name__] = build
    return build


def wave(*shape, phase=0.0, dtype=torch.float32):
    """Fixed values of both signs in [-1, 1]; leaves the global RNG alone."""
    steps = torch.arange(torch.Size(shape).numel(), dtype=torch.float64)
    return torch.sin(steps * 1.37 + 0.4 + phase).reshape(shape).to(dtype)


def fixed(module):
    with torch.no_grad():
        for i, p in enumerate(module.parameters()):
            p.copy_(0.5 * wave(*p.shape, phase=i + 1.0))
    return module


# pytorch/xla#3392
@case
def view_keeps_old_data_after_rebind():
    def f(x):
        base = x * 2
        window = base.view(3, 2)
        base.sub_(0.5)  # reaches window
        base.data = base.data * 10  # does not
        return base, window

    return f, (wave(6),)


# pytorch/xla#1718
@case
def gradient_through_overwritten_slice():
    def f(x, w):
        w = w.detach().requires_grad_()
        with torch.enable_grad():
            h = x @ w
            h[:, 1:3] = 0.25
            (g,) = torch.autograd.grad((h * h).sum(), w)
        return g, g.norm()

    return f, (wave(2, 3), wave(3, 5, phase=1))


# iree-org/iree#16168
@case
def accumulator_input_is_not_overwritten():
    def f(acc, a, b):
        return torch.addmm(acc, a, b), acc

    return f, (wave(3, 3) + 7, wave(3, 4, phase=1), wave(4, 3, phase=2))


# llvm/torch-mlir#3433
@case
def write_points_into_the_input():
    def f(grid, rows, cols, values):
        grid[rows, cols] = values
        return grid + 1

    return f, (wave(4, 5), torch.tensor([3, 0]), torch.tensor([1, 4]), wave(2) * 9)


# llvm/torch-mlir#2527
@case
def batch_norm_updates_running_stats():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(3, momentum=0.3)

        def forward(self, x):
            n = self.norm
            y = n(n(x) * 2 + 1)
            return y, n.running_mean + 0, n.running_var + 0, n.num_batches_tracked + 0

    return fixed(Net()).train(), (wave(5, 3),)


# pytorch/xla#2719
@case
def tied_weights_stay_tied():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(7, 4)
            self.head = nn.Linear(4, 7, bias=False)
            self.head.weight = self.table.weight

        def forward(self, ids):
            with torch.no_grad():
                self.table.weight.mul_(1.5)  # the head must see this
            return self.head(self.table(ids))

    return fixed(Net()), (torch.tensor([[6, 0, 2]]),)


# pytorch/xla#3604
@case
def scalars_that_briefly_coincide():
    def f(x, y):
        rates = (0.125, 0.25, 0.5)
        return tuple(x.add(y, alpha=r).sub(x * y, alpha=0.25) for r in rates)

    return f, (wave(4), wave(4, phase=1))


# pytorch/pytorch#74424
@case
def adamw_steps_across_a_state_reload():
    def f(w0, x):
        w = w0.detach().clone().requires_grad_()
        opt = torch.optim.AdamW([w], lr=0.05)
        for step in range(3):
            opt.zero_grad()
            with torch.enable_grad():
                ((x @ w) - 1).square().mean().backward()
            opt.step()
            if step == 0:
                opt.load_state_dict(opt.state_dict())
        return w.detach()

    return f, (wave(3, 2), wave(4, 3, phase=1))


# pytorch/xla#1932 (a pull request)
@case
def dropout_draws_a_new_mask_each_time():
    def f(x):
        a, b = F.dropout(x, 0.5, True), F.dropout(x, 0.5, True)
        return (a != b).any(), ((a == 0) | (a == 2)).all()

    return f, (torch.ones(256),)


# iree-org/iree#8826
@case
def float64_keeps_its_precision():
    def f(x):
        return ((x + 1e-10) - x) * 1e10  # ones in f64, zeros in f32

    return f, (wave(5, dtype=torch.float64) + 2,)


# iree-org/iree#9087
@case
def int64_values_beyond_32_bits():
    def f(ids, table):
        return ids * 3 + 1, F.embedding(ids & 3, table)

    return f, (torch.tensor([2**33 + 1, -(2**35) + 2, 3]), wave(4, 2))


# iree-org/iree#10850
@case
def float16_normalisation_stays_finite():
    def f(x):
        return F.layer_norm(x, x.shape[-1:])  # the squares overflow f16

    return f, ((wave(2, 64) * 400).half(),)


# iree-org/iree#17670
@case
def softmax_over_all_negative_rows():
    def f(x):
        return x.amax(-1), x.softmax(-1)

    return f, (wave(3, 37) - 150,)


# llvm/torch-mlir#3575
@case
def remainder_takes_the_divisor_sign():
    def f(a, b):
        return a % b

    return f, (torch.tensor([-7, 7, -7, -6]).int(), torch.tensor([3, -3, -3, 3]).int())


# llvm/torch-mlir#3866
@case
def cumsum_with_an_explicit_dtype():
    def f(mask):
        return mask.cumsum(-1, dtype=torch.float32), mask.cumsum(0)

    return f, (wave(3, 5) > 0,)


# llvm/torch-mlir#448
@case
def zero_size_slices():
    def f(x):
        nothing = x[:, 3:3]
        return nothing * 2, nothing.sum(1), torch.cat((nothing, x), 1)

    return f, (wave(2, 4),)


# llvm/torch-mlir#3293
@case
def result_shape_depends_on_data():
    def f(x):
        keep = x > 0.1
        return x[keep] * 2, keep.nonzero()

    return f, (wave(3, 4),)


# llvm/torch-mlir#1550
@case
def dict_with_nested_outputs():
    def f(x):
        h = x.relu()
        return {"score": h.sum(-1), "past": ((h, x * 2), (h - 1,))}

    return f, (wave(2, 3),)


# llvm/torch-mlir#1471
@case
def one_element_tuple_stays_a_tuple():
    return (lambda x: (x.cos(),)), (wave(2, 2),)


# llvm/torch-mlir#2445
@case
def stacked_lstm():
    return fixed(nn.LSTM(3, 4, num_layers=2, batch_first=True)).eval(), (wave(2, 3, 3),)


# mert-kurttutan/torchview#44
@case
def submodule_hands_back_its_input():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.first = nn.Linear(3, 3)
            self.skip = nn.Sequential(nn.Identity(), nn.Sequential())

        def forward(self, x):
            h = self.first(x)
            return self.skip(h) * h, h

    return fixed(Net()), (wave(2, 3),)


# mert-kurttutan/torchview#99
@case
def unregistered_submodule_in_a_list():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.stages = [fixed(nn.Linear(3, 2)), nn.Tanh()]  # .to() misses these

        def forward(self, x):
            for stage in self.stages:
                x = stage(x)
            return x

    return Net(), (wave(2, 3),)
