"""Choosing a function, printing, timing, lowering and saving."""

import subprocess
from pathlib import Path

import pytest
import torch
from oracle import assert_close

import explorer
from explorer import ExplorerError

FILES = Path(__file__).with_name("mlir")
UNARY = """func.func {}(%x: tensor<4xf32>) -> tensor<4xf32> {{
  %y = math.{} %x : tensor<4xf32>
  return %y : tensor<4xf32>
}}
"""


def test_main_is_called_unless_another_is_chosen_and_doubt_is_a_question():
    text, x = UNARY.format("@a", "sin") + UNARY.format("private @b", "cos"), torch.randn(4)
    assert_close(explorer.open_mlir(text).compile("mlir-jit")(x), x.sin())
    opened = explorer.open_mlir(text + UNARY.format("@main", "exp"))
    assert_close(opened.compile("mlir-jit")(x=x), x.exp())
    assert_close(opened.compile("cpu", function="b")(x), x.cos())
    with pytest.raises(ExplorerError, match=r"Which function is meant: @a, @c\?"):
        explorer.open_mlir(text + UNARY.format("@c", "exp")).compile("mlir-jit")(x)


def test_scalar_code_with_loops_and_blocks_runs():
    assert explorer.open_mlir(FILES / "collatz.mlir").compile("mlir-jit")(27) == 111
    assert explorer.open_mlir(FILES / "blocks.mlir").compile()(5) == 10


def test_an_upstream_test_shows_what_it_prints(capsys):
    program = explorer.open_mlir(FILES / "printing.mlir").compile()
    assert program() == () and capsys.readouterr().out == program.printed
    assert program.printed.endswith("[0.5,  0.5,  0.5]\n0.5( 7, 9 )\n")


@pytest.mark.parametrize("device", ["cpu", "mlir-jit"])
def test_code_that_never_ends_is_stopped_and_the_next_call_runs(device, monkeypatch):
    program = explorer.open_mlir(FILES / "collatz.mlir").compile(device)
    monkeypatch.setenv("EXPLORER_COMPILE_SECONDS", "1")
    with pytest.raises(explorer.DeviceError, match=r"stopped after 1 s.*never ends"):
        program(0)
    monkeypatch.undo()
    assert program(27) == 111


@pytest.mark.parametrize("device", ["cpu", "mlir-jit"])
def test_later_calls_start_no_process(device, monkeypatch):
    program, x = explorer.open_mlir(UNARY.format("@main", "exp")).compile(device), torch.randn(4)
    program(x)
    monkeypatch.setattr(subprocess, "Popen", None)
    assert_close(program(-x), (-x).exp())
    assert program.time(x) > 0


COUNTERS = {
    "cpu": """util.global private mutable @n = 0 : i32
    func.func @main(%step: i32) -> i32 {
      %old = util.global.load @n : i32
      %new = arith.addi %old, %step : i32
      util.global.store %new, @n : i32
      return %new : i32
    }""",
    "mlir-jit": """memref.global "private" @n : memref<i32> = dense<0>
    func.func @main(%step: i32) -> i32 {
      %n = memref.get_global @n : memref<i32>
      %old = memref.load %n[] : memref<i32>
      %new = arith.addi %old, %step : i32
      memref.store %new, %n[] : memref<i32>
      return %new : i32
    }""",
}


@pytest.mark.parametrize("device", COUNTERS)
def test_each_call_starts_from_the_initial_globals(device):
    program = explorer.open_mlir(COUNTERS[device]).compile()
    assert program.device.name == device and [program(-3), program(4)] == [-3, 4]


def test_a_word_in_a_string_does_not_choose_the_compiler():
    noted = UNARY.format("@main", "exp").replace("%x :", '%x {note = "memref<4xf32>"} :')
    assert explorer.open_mlir(noted).lower().target.name == "cpu"


def test_a_traced_program_is_compared_with_a_function_or_with_opened_mlir():
    x = torch.randn(4)
    traced = explorer.trace(torch.exp, x).compile("cpu")
    opened = explorer.open_mlir(UNARY.format("@main", "exp")).compile("cpu")
    assert type(opened) is type(traced) is explorer.Program
    assert traced.compare(opened, x) and opened.compare(traced, x)
    assert traced.compare(torch.Tensor.exp_, x) and traced.compare(torch.exp, x)
    assert not traced.compare(torch.sin, *traced.example_inputs())


@pytest.mark.parametrize("device", ["cpu", "mlir-jit"])
def test_it_is_lowered_timed_and_saved(device, tmp_path):
    opened = explorer.open_mlir(UNARY.format("@main", "exp")).apply("canonicalize")
    lowered, x = opened.lower(device), torch.randn(4)
    assert list(lowered.stages.values())[-1].lines(line=2)
    program = lowered.load()
    profile = program.profile(x)
    assert 0 < profile.warm < 0.1 and "eager" not in str(profile)
    assert device != "cpu" or profile.by_line()[0].name == "mlir:2"
    assert program.draw(overlay=["fusion", profile]).nodes
    program.save(tmp_path / "saved")
    loaded = explorer.load(tmp_path / "saved")
    assert loaded.compare(program, x).ok and loaded.compare(torch.exp, x).ok
    assert loaded.dispatches[0].sources[0].code.startswith("%y = math.exp")
    with pytest.raises(explorer.DeviceError, match="recompile=True"):
        explorer.load(tmp_path / "saved", "vulkan")
