import sys
from pathlib import Path

import pytest

from explorer.command import main

MODELS = """
import torch
from torch import nn

print("loading")


def net():
    return nn.Sequential(nn.Linear(8, 4), nn.Dropout(), nn.ReLU())


def with_inputs():
    return net(), torch.randn(3, 8)


def lookup(table, *, ids):
    return table[ids]


def nothing():
    return 3
"""
KERNEL = """
func.func @double(%x: tensor<4xf32>) -> tensor<4xf32> {
  %0 = arith.addf %x, %x : tensor<4xf32>
  return %0 : tensor<4xf32>
}
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "my_models.py").write_text(MODELS)
    (tmp_path / "broken.py").write_text("import torch\nraise ValueError('no data')\n")
    (tmp_path / "double.mlir").write_text(KERNEL)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in ("my_models", "_my_models", "broken"):
        sys.modules.pop(name, None)


@pytest.fixture
def command(capsys):
    def call(line, status=0):
        assert main(line.split()) == status
        out, err = capsys.readouterr()
        return err if status else out

    return call


def test_a_factory_of_a_package_is_drawn(command):
    target = "torchvision.models:resnet18 --input 1x3x224x224 --meta"
    command(f"draw {target} --fit slide -o net.svg -o net.pdf")
    assert "Conv 7×7, 64, /2" in Path("net.svg").read_text()
    assert Path("net.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("my_models.py:net -i 2x8", ">2×4<"),
        ("my_models:with_inputs", ">3×4<"),
        ("my_models:net -i 2x8 --train", ">Dropout<"),
        ("my_models:lookup -i 5x3:f16 -i ids=7:int64", ">7×3<"),
        ("my_models:net -i 2x8 --fit 300x200 --theme dark", 'width="300pt"'),
        ("my_models:net -i 2x8 --no-optimize --stage linalg", ">linalg.matmul<"),
        ("my_models:net -i 2x8 --no-optimize --overlay time", ">Measured time<"),
        ("double.mlir", ">arith.addf<"),
    ],
)
def test_draw_prints_svg_and_nothing_else(command, line, expected):
    svg = command(f"draw {line}")
    assert svg.startswith("<svg") and expected in svg


def test_ir(command):
    assert "torch.aten.addmm" in command("ir my_models:net -i 2x8")
    command("ir my_models:net -i 2x8 --no-optimize --stage flow -o net.mlir")
    assert "flow.dispatch" in Path("net.mlir").read_text()


def test_run_shows_and_checks_the_results(command):
    assert "output: f32[2, 4] = " in command("run my_models:net -i 2x8 --no-optimize")
    assert "output: f32[4] = " in command("run double.mlir")


def test_devices(command):
    assert {"cpu", "vulkan"} <= {line.split()[0] for line in command("devices").splitlines()}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("draw my_models", "package.module:name"),
        ("draw absent.py:net", "no file 'absent.py'"),
        ("draw absent:net", "No module named 'absent'"),
        ("draw absent.mlir", "absent.mlir"),
        ("draw broken.py:net", "raise ValueError('no data')"),
        ("draw my_models:nett", "closest names are: net"),
        ("draw my_models:nothing", "must give a module or a function"),
        ("draw my_models:net", "such as --input"),
        ("draw my_models:net -i 2x9", "Check --input"),
        ("draw my_models:net -i 2x8:real", "not a dtype"),
        ("draw my_models:net -i 2x8 -o net.jpg", ".svg, .pdf, .png, .dot"),
        ("ir my_models:net -i 2x8 --no-optimize --stage llvmir", "aten, torch, linalg"),
    ],
)
def test_a_mistake_gets_a_message_and_no_traceback(command, line, message):
    error = command(line, status=2)
    assert message in error and "Traceback" not in error


def test_a_bad_shape_is_refused_with_an_example(capsys):
    with pytest.raises(SystemExit):
        main(["draw", "my_models:net", "--input", "big"])
    assert "1x3x224x224" in capsys.readouterr().err


def test_the_case_of_a_suffix_does_not_matter(command):
    Path("my_models.py").rename("my_models.PY")
    Path("double.mlir").rename("double.MLIR")
    assert "torch.aten.relu" in command("ir my_models.PY:with_inputs")
    command("draw double.MLIR -o graph.Svg")
    assert "arith.addf" in Path("graph.Svg").read_text()
