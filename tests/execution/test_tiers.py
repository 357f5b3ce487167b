import pytest
import torch
from oracle import assert_close, assert_like_eager
from torch import nn

import explorer
from explorer import lazy
from explorer.errors import CompileError, FallbackWarning

DOUBLE = """
func.func @double(%x: tensor<?xf32>) -> tensor<?xf32> {
  %y = arith.addf %x, %x : tensor<?xf32>
  return %y : tensor<?xf32>
}
"""


def with_an_unlowerable_op(x):
    y = torch.special.bessel_j0(x + 1)
    return y * 2


def test_an_op_with_no_lowering_runs_on_the_host_between_segments(device):
    computation = explorer.trace(with_an_unlowerable_op, x := torch.randn(4))
    with pytest.warns(
        FallbackWarning, match=r"aten.special_bessel_j0 at test_tiers.py:\d+"
    ) as caught:
        program = computation.compile(device)
    assert len(caught) == 1 and len(program.plan.compiled) == 2
    assert_close(program(x), with_an_unlowerable_op(x))
    (marked,) = [line for line in program.debug_string().splitlines() if "tier: host" in line]
    assert "bessel_j0" in marked
    with pytest.raises(CompileError, match=r"y = torch.special.bessel_j0\(x \+ 1\)"):
        computation.compile(device, strict=True)


def test_only_the_op_that_crashes_the_compiler_moves_down_and_it_is_remembered(compiler, tmp_path):
    compiler(f'echo >> {tmp_path}/runs; case "$input" in *aten.atan*) kill -SEGV $$;; esac')
    x = torch.randn(3, 13)

    def model(x):
        return (x.exp().atan() + 1).sqrt()

    with pytest.warns(FallbackWarning, match="aten.atan .* crashed"):
        program = assert_like_eager(model, x, strict=False)
    assert program.fallbacks == {"aten.atan": 1}
    runs = (tmp_path / "runs").read_text()
    with pytest.raises(CompileError, match=r"(?s)crashed.*x.exp\(\).atan\(\)"):
        explorer.trace(model, x).compile(strict=True)
    assert (tmp_path / "runs").read_text() == runs
    with pytest.raises(CompileError, match=r"(?s)crashed.*x.neg\(\).atan\(\)"):
        explorer.trace(lambda x: x.neg().atan(), x).compile(strict=True)


def test_a_rejected_op_that_only_a_workaround_adds_ends_in_a_fallback(compiler):
    def shift(x):
        x[1:] = x[:-1].clone()

    compiler('case "$input" in *optimization_barrier*) echo "error: barrier" >&2; exit 1;; esac')
    with pytest.warns(FallbackWarning, match="rejects it"):
        assert_like_eager(shift, torch.randn(37), strict=False)


def test_ops_that_fail_only_when_fused_are_kept_apart(compiler):
    compiler(
        'case "$input" in *.clone*) ;; *"aten.neg %0"*) echo "error: fused" >&2; exit 1;; esac'
    )
    assert not assert_like_eager(lambda x: -x.exp(), torch.randn(17)).fallbacks


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("kill -SEGV $$", "even on an empty program"),
        ("kill -KILL $$", "was killed"),
        ("sleep 60", "did not finish"),
    ],
)
def test_a_broken_compiler_gives_an_error_with_the_users_line(
    script, message, compiler, monkeypatch, lazy_cpu
):
    compiler(script)
    monkeypatch.setenv("EXPLORER_COMPILE_SECONDS", "3")
    x = torch.ones(len(message), 19)
    y = x.to("lazy") * 3
    with pytest.raises(explorer.ExplorerError, match=rf'(?s){message}.*y = x.to\("lazy"\) \* 3'):
        lazy.mark_step()
    monkeypatch.undo()
    assert_close(y.cpu(), x * 3)


@pytest.mark.parametrize(
    ("op", "file", "build"),
    [
        ("softmax", "softmax.mlir", lambda: nn.Softmax(-1)),
        ("aten::native_layer_norm", "kernels/layer_norm.mlir", lambda: nn.LayerNorm(21, eps=0.1)),
        (torch.ops.aten.mm, "matmul.mlir", lambda: nn.Linear(21, 10, bias=False)),
    ],
)
@pytest.mark.filterwarnings("error")
def test_the_shipped_kernels_run(op, file, build, device):
    model, x = build(), torch.randn(2, 5, 21) * 5
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    program = explorer.trace(model, x).compile(device, kernels={op: file}, strict=True)
    assert "tier: kernel" in program.debug_string() and not program.fallbacks
    assert_close(program(x), model(x), atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_kernel_is_text_a_file_or_a_function_and_is_part_of_the_key(tmp_path, encoding):
    path = tmp_path / "zwöfach.mlir"
    path.write_text(DOUBLE, encoding, newline="\r\n")
    computation = explorer.trace(lambda x: x.relu() + 1, x := torch.tensor([-1.0, 2]))
    for kernel in (DOUBLE, path, lambda x: x.numpy() * 2):
        assert computation.compile(kernels={"relu": kernel})(x).tolist() == [-1, 5]
    assert computation.compile()(x).tolist() == [1, 3]
    assert computation.compile(kernels={("relu", "vulkan"): DOUBLE})(x).tolist() == [1, 3]


def test_kernels_on_the_lazy_device_are_counted(lazy_cpu):
    lazy.initialize(kernels={"relu": DOUBLE, "aten.neg": lambda x: x * 10})
    assert (-torch.tensor([-1.0, 2], device="lazy").relu()).tolist() == [-20, 40]
    assert lazy.metrics().kernels == {"aten.relu": 1, "aten.neg": 1}
    assert lazy.metrics().fallbacks == {"aten.neg": 1}


def test_a_device_in_a_key_may_be_spelled_as_for_compile():
    computation = explorer.trace(torch.relu, x := torch.tensor([-1.0, 2]))
    for device in (" CPU", torch.device("cpu"), computation.compile("cpu").device):
        assert computation.compile("cpu", kernels={("relu", device): DOUBLE})(x).tolist() == [-2, 4]


@pytest.mark.parametrize(
    ("function", "kernels", "reason"),
    [
        (lambda x: x.softmax(0), {"softmax": "softmax.mlir"}, "it needs dim=-1"),
        (lambda x: x.addmm(x, x), {"mm": "matmul.mlir"}, "no such op.*aten.addmm"),
        (lambda x: x + torch.rand_like(x) * 0, {"rand_like": DOUBLE}, "a host op's place"),
        (lambda x: torch.cond(x.sum() > 0, torch.relu, torch.neg, (x,)), {"relu": abs}, "a branch"),
    ],
)
def test_a_kernel_that_goes_unused_says_why_and_is_an_error_if_strict(function, kernels, reason):
    computation = explorer.trace(function, x := torch.randn(2, 2))
    with pytest.warns(UserWarning, match=reason):
        assert_close(computation.compile(kernels=kernels)(x), computation.compile()(x))
    with pytest.raises(explorer.CompileError, match=reason):
        computation.compile(kernels=kernels, strict=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kernels": {("softmax", "cpuu"): "softmax.mlir"}}, "no kind of device"),
        ({"kernels": {"softmax": "softmax.mlir"}, "strict": True}, "it needs dim=-1"),
    ],
)
def test_kernels_are_checked_on_the_other_ways_in(options, message, lazy_cpu):
    x = torch.randn(2, 3)
    with pytest.raises(explorer.ExplorerError, match=message):
        lazy.initialize(**options)
        x.to("lazy").softmax(0).cpu()
    with pytest.raises(Exception, match=message):
        torch.compile(lambda x: x.softmax(0), backend="explorer", options=options)(x)


@pytest.mark.parametrize(
    ("kernels", "message"),
    [
        ({"reluu": DOUBLE}, "not an op"),
        ({("reluu", "vulkan"): DOUBLE}, "not an op"),
        ({torch.ops.aten.relu_.default: DOUBLE}, "not an op"),
        ({torch.ops.aten.linear.default: DOUBLE}, "not an op"),
        ({("relu", "cpuu"): DOUBLE}, "no kind of device.*Did you mean 'cpu'"),
        ({("relu", "aten.tanh"): DOUBLE}, "no kind of device"),
        ({("relu", None): DOUBLE}, "no kind of device"),
        ({("relu", "cpu", "vulkan"): DOUBLE}, "an op, or a pair"),
        ({"relu": "missing.mlir"}, "The shipped kernels are"),
        ({"relu": DOUBLE.replace("addf", "plus")}, "(?s)line 3.*arith.plus"),
        ({"relu": lambda x: x[:1]}, r"returned f32\[1\], where the graph expects f32\[2\]"),
    ],
)
def test_a_bad_kernel_is_refused(kernels, message):
    with pytest.raises(explorer.ExplorerError, match=message):
        explorer.trace(torch.relu, torch.ones(2)).compile(kernels=kernels)(torch.ones(2))
