"""Each stated limit holds at its value, and running out of memory names a size and a line."""

import pytest
import torch
from oracle import assert_close, assert_like_eager

import explorer
from explorer import lazy
from explorer.compiler import cache
from explorer.errors import CompileError, FallbackWarning, OutOfMemoryError

STEPS = {
    "op": lambda x: x + 1,
    "write": lambda x: x.add_(1),
    "op on a view": lambda x: x.t() + 1,
    "write to a view": lambda x: (x[0].add_(1), x)[1],
    "copy": lambda x: (x[0].copy_(x[1]), x)[1],
}


def repeated(step, count, x):
    for _ in range(count):
        x = step(x)
    return x


@pytest.mark.parametrize("step", STEPS)
def test_a_trace_may_have_just_so_many_ops(step, monkeypatch):
    monkeypatch.setenv("EXPLORER_GRAPH_OPS", "50")
    explorer.trace(lambda x: repeated(STEPS[step], 50, x), torch.ones(2, 2))
    with pytest.raises(explorer.ExplorerError, match="passed 50 ops"):
        explorer.trace(lambda x: repeated(STEPS[step], 51, x), torch.ones(2, 2))


@pytest.mark.parametrize("step", STEPS)
def test_just_so_many_ops_may_wait(step, monkeypatch, request):
    monkeypatch.setenv("EXPLORER_PENDING_OPS", "50")
    request.getfixturevalue("lazy_cpu")
    x = repeated(STEPS[step], 50, torch.eye(2).to("lazy"))
    with pytest.warns(FallbackWarning, match="mark_step"):
        x = STEPS[step](x)
    assert_close(x.cpu(), repeated(STEPS[step], 51, torch.eye(2)))


def test_a_file_may_be_just_so_large(monkeypatch, tmp_path):
    monkeypatch.setenv("EXPLORER_FILE_MEGABYTES", "1")
    path = tmp_path / "padded.mlir"
    path.write_text("func.func @f() { return }".ljust(2**20))
    assert "@f" in explorer.open_mlir(path).to_string()
    path.write_text("func.func @f() { return }".ljust(2**20 + 1))
    with pytest.raises(explorer.ExplorerError, match="has 2 MB, and the limit is 1"):
        explorer.open_mlir(path)


def test_the_cache_may_be_just_so_large(monkeypatch, tmp_path):
    monkeypatch.setenv("EXPLORER_CACHE", str(tmp_path))
    cache.write("empty", b"")
    room = 2**20 - (tmp_path / "empty.entry").stat().st_size
    monkeypatch.setenv("EXPLORER_CACHE_MEGABYTES", "1")
    cache.write("empty", bytes(room))
    assert cache.read("empty") == bytes(room)
    cache.write("empty", bytes(room + 1))
    assert cache.read("empty") is None


def test_the_longest_sort_is_compiled():
    assert_like_eager(torch.msort, torch.randn(2048))
    with pytest.raises(CompileError, match="more than 2048"):
        assert_like_eager(torch.msort, torch.randn(2049))


@pytest.mark.parametrize("text", ["nan", "-1", "many"])
def test_a_limit_that_could_never_be_met_is_refused(text, monkeypatch):
    monkeypatch.setenv("EXPLORER_GRAPH_OPS", text)
    with pytest.raises(explorer.ExplorerError, match="EXPLORER_GRAPH_OPS must be a number"):
        explorer.trace(torch.neg, torch.ones(1))


LENGTH = 10**7  # its square is more than a process can address
OUTER_LINE = r"(?s)f32\[10000000, 10000000\] \(400 TB\).*x\[:, None\] \* x"


def outer(x):
    x = x.neg()
    return x[:, None] * x


def test_a_run_with_no_room_names_the_size_and_the_line(device):
    program = explorer.trace(outer, explorer.dynamic(torch.ones(3), 0)).compile(device)
    with pytest.raises(OutOfMemoryError, match=OUTER_LINE) as caught:
        program(torch.ones(LENGTH))
    assert f"on {device}" in str(caught.value)
    assert_close(program(torch.ones(2)), torch.ones(2, 2))


def test_a_step_with_no_room_leaves_the_other_tensors(lazy_cpu):
    x = torch.ones(LENGTH).to("lazy")
    large, small = outer(x), x[:2] + 1
    with pytest.raises(OutOfMemoryError, match=OUTER_LINE):
        lazy.mark_step()
    lazy.mark_step()
    assert small.tolist() == [2, 2] and large.shape == (LENGTH, LENGTH)


def test_a_trace_with_no_room_names_the_size_and_the_line():
    x = torch.ones(LENGTH)
    with pytest.raises(OutOfMemoryError, match=OUTER_LINE):
        explorer.trace(lambda x: outer(x).sum().item(), x)
    with pytest.raises(OutOfMemoryError, match=r"(?s)400 TB.*torch.randn\(LENGTH"):
        explorer.trace(lambda: torch.randn(LENGTH, LENGTH))
    with pytest.raises(OutOfMemoryError, match=r"(?s)400 TB.*explorer.trace\(torch.neg"):
        explorer.trace(torch.neg, x.repeat(2).unfold(0, LENGTH, 1))


def test_an_argument_with_no_room_names_the_size_and_the_line():
    program = explorer.trace(torch.neg, explorer.dynamic(torch.ones(2, 3), 0, 1)).compile("cpu")
    with pytest.raises(OutOfMemoryError, match=r"(?s)400 TB.*program\(torch.ones"):
        program(torch.ones(1).expand(LENGTH, LENGTH))


def test_a_compiler_with_no_room_is_not_held_against_the_op(compiler, tmp_path):
    abort = "echo 'LLVM ERROR: out of memory' >&2; kill -ABRT $$"
    compiler(f"[ -e {tmp_path}/once ] || {{ touch {tmp_path}/once; {abort}; }}")
    computation = explorer.trace(outer, torch.ones(43))
    with pytest.raises(CompileError, match=r"(?s)out of memory.*f32\[43, 43\] \(7.4 kB\).*\* x"):
        computation.compile("cpu")
    assert not computation.compile("cpu").fallbacks
