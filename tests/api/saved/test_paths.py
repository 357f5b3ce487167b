"""A saved program names none of its author's folders, and its links to source still work."""

import runpy
import sys
import tempfile
import types
from pathlib import Path

import pytest
import torch

import explorer
from explorer.api.saved.paths import without_folders

MODEL = """\
import torch
class Net(torch.nn.Linear):
    def forward(self, x, config=None):
        return self.helper(super().forward(x), {folder!r})  # as in {folder}/notes.txt
    def extra_repr(self):
        return "from {folder}/checkpoints"
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "secret" / "other").mkdir(parents=True)
    return tmp_path / "secret"


def saved_and_loaded(program, tmp_path):
    program.save(tmp_path / "saved")
    temporary = f"{tempfile.gettempdir()}/"
    private = ("secret", temporary, sys.prefix, str(Path(explorer.__path__[0]).parent))
    found = [
        (x.name, y)
        for x in (tmp_path / "saved").iterdir()
        for y in private
        if y.encode() in x.read_bytes()
    ]
    assert not found
    return explorer.load(tmp_path / "saved")


def model_in(folder):
    """Its two files have the same name."""
    (folder / "model.py").write_text(MODEL.format(folder=str(folder)))
    (folder / "other" / "model.py").write_text("\n\n\ndef helper(x, _): return x.tanh()\n")
    model = runpy.run_path(str(folder / "model.py"))["Net"](8, 8)
    model.helper = runpy.run_path(str(folder / "other" / "model.py"))["helper"]
    return model


@pytest.mark.parametrize("device", ["cpu", "vulkan", "mlir-jit"])
def test_a_traced_model_keeps_its_links_and_its_guards(device, folder, tmp_path):
    model, x = model_in(folder), torch.randn(8, 8)
    config = types.SimpleNamespace(name_or_path=str(folder / "checkpoints"))
    schedule = explorer.Schedule("addmm", file=folder / "model.py").tile(4, 4)
    computation = explorer.trace(model, x, config)
    program = computation.compile(device, schedule=schedule if device != "vulkan" else None)
    loaded = saved_and_loaded(program, tmp_path)
    torch.testing.assert_close(loaded(x, config), model(x))
    with pytest.raises(explorer.GuardError):
        loaded(x, types.SimpleNamespace(name_or_path=str(folder / "other" / "checkpoints")))
    product, tanh = (op.source for op in loaded.graph.ops[-2:])
    assert product.place == tanh.place == "model.py:4" and product.file != tanh.file
    assert product.code.startswith("return self.helper(super().forward(x), '…')")
    for file in ("model.py", folder / "model.py"):
        assert "matmul" in str(loaded.stages["linalg"].excerpt(file=file, line=4))


def test_opened_mlir_keeps_its_text_less_the_folders(folder, tmp_path):
    (folder / "twice.mlir").write_text(f"""// from {folder}/export.py
func.func @main(%x: tensor<3xf32> loc("{folder}/model.py":1:1)) -> tensor<3xf32> {{
  %y = arith.addf %x, %x : tensor<3xf32> loc("{folder}/model.py":4:2)
  return %y : tensor<3xf32>
}}""")
    loaded = saved_and_loaded(explorer.open_mlir(folder / "twice.mlir").compile("cpu"), tmp_path)
    assert loaded(torch.ones(3)).tolist() == [2] * 3
    assert 'loc("model.py":4:2)' in loaded.unit.stage.facts.text
    assert "arith.addf" in str(loaded.unit.stage.excerpt(file=folder / "twice.mlir", line=3))


def test_an_onnx_file_loses_its_exporters_notes(folder, tmp_path):
    import onnx

    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 18]> g (float[3] x) => (float[3] y) { y = Relu(x) }'
    )
    trace = f'File "{folder}/model.py", line 4, in forward\n    return x.relu()'
    model.graph.node[0].metadata_props.add(key="pkg.torch.onnx.stack_trace", value=trace)
    model.graph.node[0].doc_string = model.doc_string = trace
    onnx.save(model, folder / "net.onnx")
    loaded = saved_and_loaded(explorer.open_onnx(folder / "net.onnx").compile("cpu"), tmp_path)
    assert loaded.verify(torch.randn(3)).ok
    assert "model.py:4" in [op.source.place for op in loaded.plan.graph.ops]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('load("/home/Ada L/my net/w.pt")', 'load("w.pt")'),
        (r"load(r'C:\Users\ada\w.pt', 'D:/ada', '\\\\host\\ada')", "load(r'w.pt', '…', '…')"),
        ('open(f"~/ada/{name}.npy")', 'open(f"{name}.npy")'),
        ("root=/home/ada/data, size=3  # file:///home/ada/a.py", "root=…, size=3  # a.py"),
        ('y = a / b /c + x["k"]/z/w + Path("a")/"b"/"c"  # https://host/a/b', None),
        ('// a comment, "jit(f)/dense/add", "/" and "\\n"', None),
    ],
)
def test_only_absolute_paths_are_cut(text, expected):
    assert without_folders(text) == (expected or text)
