import sys
from pathlib import Path

import onnx
import onnxruntime
import pytest
import safetensors.torch
import torch
from onnx import parser
from oracle import assert_close
from torch import nn

import explorer
from explorer import ExplorerError
from explorer.command import main
from explorer.recording.onnx.ops.registry import CONVERTERS
from explorer.widgets.documents import catalog

pytestmark = pytest.mark.xdist_group("onnx")

SAVED_AS_MLIR = Path(__file__).parents[2] / "fixtures/version_2/onnx_program"
BRANCHES = """<ir_version: 8, opset_import: ["": 13]>
pick (float[n] x, float[n] y, bool flag) => (float[n] z) {
  z = If (flag) <then_branch = a () => (float[n] sum) { sum = Add(x, y) },
                 else_branch = b () => (float[n] product) { product = Mul(x, y) }>
}"""


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(12, 12, 3, padding=1)

    def forward(self, x):
        return x + self.conv(x).relu()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.head = nn.Sequential(Block(), Block()), nn.Linear(12, 10)

    def forward(self, image):
        return self.head(self.blocks(image).mean((2, 3)))


def by_runtime(path, **inputs):
    session = onnxruntime.InferenceSession(path)
    return torch.from_numpy(session.run(None, {name: x.numpy() for name, x in inputs.items()})[0])


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    path, x = tmp_path_factory.mktemp("onnx") / "сеть é.ONNX", torch.randn(2, 12, 6, 6)
    options = {"dynamic_shapes": [{0: "batch"}], "output_names": ["scores"], "verbose": False}
    torch.onnx.export(Net().eval(), (x,), path, external_data=True, **options)
    assert len(list(path.parent.iterdir())) == 2
    return path


def test_external_data_and_a_named_size_agree_with_onnx_runtime(exported, device):
    program = explorer.open_onnx(exported).compile(device)
    for x in (torch.randn(1, 12, 6, 6), torch.randn(5, 12, 6, 6)):
        assert_close(program(image=x), by_runtime(exported, image=x))
    assert program.verify(x).ok and program.verify(x).labels[1] == "ONNX Runtime"


def test_it_keeps_its_modules_and_lines_down_to_the_kernels(exported, tmp_path):
    computation = explorer.open_onnx(exported)
    figure = computation.draw()
    assert "Block ×2" in [part.label for part in (*figure.nodes, *figure.clusters)]
    assert all(word in figure.to_svg() for word in ("batch×12×6×6", ">scores<"))
    assert "blocks.0.conv.weight" in [x.name for x in computation.parameters]
    assert len(computation.to_string()) < 10_000
    program, x = computation.compile("cpu"), torch.randn(3, 12, 6, 6)
    assert {"blocks.0.conv", "blocks.1.conv", "head"} <= {
        x for d in program.dispatches for x in d.modules
    }
    assert any("self.conv(x)" in source.code for d in program.dispatches for source in d.sources)
    assert program.profile(x).by_module(1)[0].name == "blocks"
    program.save(tmp_path / "saved")
    assert_close(explorer.load(tmp_path / "saved")(x), by_runtime(exported, image=x))


def layers():
    """Returns a model whose nodes and weights are named as TorchScript's exporter names them."""
    model = parser.parse_model("""<ir_version: 8, opset_import: ["": 17]>
      g (float[n, 4] x) => (float[n, 4] y, float[n] total) <int64[1] axes = {1}> {
        "/encoder/fc/out" = MatMul(x, "onnx::MatMul_7")  y = Tanh("/encoder/fc/out")
        total = ReduceSum <keepdims=0> (y, axes) }""")
    weight = onnx.numpy_helper.from_array(torch.randn(4, 4).numpy(), "onnx::MatMul_7")
    model.graph.initializer.append(weight)
    names = ("/encoder/fc/MatMul", "/encoder/act/Tanh", "/head/ReduceSum")
    for node, name in zip(model.graph.node, names, strict=True):
        node.name = name
    return model


def test_the_text_is_the_first_stage_and_is_linked_also_after_saving(tmp_path):
    computation = explorer.open_onnx(layers())
    computation.set_parameter_name("onnx::MatMul_7", "projection")
    program = computation.compile("cpu")
    program.save(tmp_path)
    for each in (program, explorer.load(tmp_path)):
        stage = each.stages["onnx"]
        assert list(each.stages)[:3] == ["onnx", "aten", "torch"]
        assert stage.op_counts == {"onnx.MatMul": 1, "onnx.Tanh": 1, "onnx.ReduceSum": 1}
        lines = stage.to_string().split("\n")
        (tanh,) = stage.lines(op="aten.tanh")
        assert stage.sources_at(tanh)[0].code == lines[tanh - 1].strip()
        assert lines[tanh - 1].strip() == 'y = Tanh ("/encoder/fc/out")'
        assert stage.lines(module="encoder") == [tanh - 1, tanh]
        declared, used = (lines[n - 1] for n in stage.lines(parameter="projection"))
        assert "initializer float[4, 4]" in declared and "= MatMul" in used
        assert "tanh" in str(each.stages["torch"].excerpt(op=stage.ops[1]))
        assert [op.line for op in stage.graph.ops] == [tanh - 1, tanh, tanh + 1]
        assert [x.name for x in each.verify().outputs] == ["y", "total"]


def test_the_widget_and_the_command_take_a_file(tmp_path, capsys):
    onnx.save(layers(), path := tmp_path / "layers.onnx")
    view = explorer.explore(path)
    for request in (("ir", "onnx"), ("source",)):
        document = catalog.make(view._state, request)
        linked = [document["lines"][n] for n, x in document["links"].items() if x.get("handles")]
        assert document["language"] == "onnx" and len(linked) == 3 and "Tanh" in linked[1]
    assert main(["run", str(path)]) == 0
    assert "matches ONNX Runtime" in capsys.readouterr().out


def test_a_figure_shows_layers_and_no_numbered_weights_or_axes():
    computation = explorer.open_onnx(layers())
    modules = [op.source.module for op in computation.graph.ops]
    assert modules == ["encoder.fc", "encoder.act", "head"]
    for options in ({"collapse": "encoder"}, {"depth": 3}, {"style": "paper"}):
        shown = computation.draw(**options).to_dot()
        assert "MatMul_7" not in shown and "axes" not in shown and "total" in shown
    assert "Linear" in computation.draw(depth=3).to_dot()


def test_a_local_function_is_a_module_of_its_name():
    model = parser.parse_model("""<ir_version: 8, opset_import: ["": 17, "own": 1]>
      g (float[2] x) => (float[2] z) { y = own.Gate(x)  z = own.Gate(y) }
      <domain: "own", opset_import: ["": 17]>
      Gate (a) => (c) { b = Tanh(a)  d = Exp(b)  c = Mul(a, d) }""")
    assert [x.label for x in explorer.open_onnx(model).draw().clusters] == ["Gate", "Gate"]


def test_branches_are_drawn_and_taken_and_equal_sizes_are_checked():
    computation, (x, y) = explorer.open_onnx(parser.parse_model(BRANCHES)), torch.randn(2, 3)
    assert {"then", "else"} <= {x.label for x in computation.draw().clusters}
    program = computation.compile("cpu")
    assert_close([program(x, y, torch.tensor(flag)) for flag in (True, False)], [x + y, x * y])
    with pytest.raises(explorer.GuardError, match="The size n is 3 in x, and 2 in y"):
        program(x, y[:2], torch.tensor(True))


def test_verify_uses_an_exact_int8_product_and_can_fail(monkeypatch):
    model = parser.parse_model("""<ir_version: 8, opset_import: ["": 17]>
      g (uint8[5, 64] x) => (int32[5, 32] y) { y = MatMulInteger(x, w) }""")
    weight = torch.full((64, 32), 127, dtype=torch.int8).numpy()  # pairs overflow 16 bits
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    x = torch.full((5, 64), 255, dtype=torch.uint8)
    program = explorer.open_onnx(model).compile("cpu")
    assert program(x).unique().tolist() == [64 * 127 * 255] and program.verify(x).ok
    monkeypatch.setitem(CONVERTERS, "MatMulInteger", lambda a, b: a[:, :32].int())
    verdict = explorer.open_onnx(model).compile("cpu").verify(x)
    assert not verdict.ok and "than it has in ONNX Runtime" in str(verdict)


def test_a_node_on_the_host_warns_and_is_saved(tmp_path):
    model = parser.parse_model("""<ir_version: 8, opset_import: ["": 17]>
      g (int64 n, uint32[1] a) => (float[k] y, uint32[1] b) {
        window = HannWindow(n)  y = Neg(window)  b = Add(a, a) }""")
    with pytest.warns(explorer.FallbackWarning) as caught:
        explorer.open_onnx(model).compile("cpu").save(tmp_path)
    assert "onnx.Add at model.onnx:5 runs in ONNX's evaluator" in str(caught[-1].message)
    y, b = explorer.load(tmp_path)(torch.tensor(6), torch.tensor([2**30], dtype=torch.uint32))
    assert_close(y, -torch.hann_window(6))
    assert b.tolist() == [2**31]


def test_a_program_that_was_saved_as_imported_mlir_still_loads():
    program, x = explorer.load(SAVED_AS_MLIR), torch.randn(5, 3)
    (weight,) = safetensors.torch.load_file(SAVED_AS_MLIR / "weights.safetensors").values()
    assert_close(program(x=x), (x @ weight).relu())
    assert (verdict := program.verify(x)).ok and verdict.labels[1] == "ONNX Runtime"


def test_what_is_wrong_with_a_file_is_named(exported, tmp_path):
    path = tmp_path / "model.onnx"
    whole = exported.read_bytes()
    for data, message in [
        (whole, "cannot be imported.*external data"),
        (whole[:200], "truncated or damaged"),
        (b"hello", "not an ONNX model"),
        (b"\x80\x04pickled", "is a pickle, not an ONNX model"),
    ]:
        path.write_bytes(data)
        with pytest.raises(ExplorerError, match=f"(?s){message}"):
            explorer.open_onnx(path)
    with pytest.raises(ExplorerError, match=r"Give it to explorer.open_onnx"):
        explorer.open_mlir(exported)


def test_external_data_is_not_taken_from_outside_the_models_folder(exported, tmp_path):
    model = onnx.load(exported, load_external_data=False)
    for entry in (x for each in model.graph.initializer for x in each.external_data):
        if entry.key == "location":
            entry.value = str(exported.with_name(entry.value))
    (path := tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(ExplorerError, match="cannot be imported"):
        explorer.open_onnx(path)


def test_without_the_package_it_says_what_to_install(exported, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(ExplorerError, match="pip install onnx"):
        explorer.open_onnx(exported)


def test_it_runs_on_mlir_jit(exported):
    assert explorer.open_onnx(exported).compile("mlir-jit").verify(torch.randn(3, 12, 6, 6)).ok
