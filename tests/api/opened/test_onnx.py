import sys

import onnx
import onnxruntime
import pytest
import torch
from onnx import parser
from oracle import assert_close
from torch import nn

import explorer
from explorer import ExplorerError

pytestmark = pytest.mark.xdist_group("onnx")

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
    stage = explorer.open_onnx(exported)
    figure = stage.draw()
    assert "Block ×2" in [part.label for part in (*figure.nodes, *figure.clusters)]
    assert all(
        word in figure.to_svg() for word in ("batch×12×6×6", ">scores<", "blocks.0.conv.weight")
    )
    assert len(stage.to_string(elide=False)) < 10_000
    program, x = stage.compile("cpu"), torch.randn(3, 12, 6, 6)
    assert {"blocks.0.conv", "blocks.1.conv", "head"} <= {
        x for d in program.dispatches for x in d.modules
    }
    assert any("self.conv(x)" in source.code for d in program.dispatches for source in d.sources)
    assert program.profile(x).by_module(1)[0].name == "blocks"
    program.save(tmp_path / "saved")
    assert explorer.load(tmp_path / "saved").verify(x).ok
    assert stage.compile("mlir-jit").verify(x).ok


def test_nodes_are_grouped_by_their_names(tmp_path):
    model = parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17]> '
        "g (float[2] x) => (float[2] z) { y = Exp(x) z = Neg(y) }"
    )
    for node, name in zip(model.graph.node, ("/layer/layer.0/act/Exp", "/head/Neg"), strict=True):
        node.name = name
    assert [op.source.module for op in explorer.open_onnx(model).ops if "onnx." in op.name] == [
        "layer.0.act",
        "head",
    ]


def test_branches_are_drawn_and_taken_and_equal_sizes_are_checked():
    stage, (x, y) = explorer.open_onnx(parser.parse_model(BRANCHES)), torch.randn(2, 3)
    figure = stage.draw()
    (add,), (then,) = (
        [x for x in parts if x.label == label]
        for parts, label in ((figure.nodes, "onnx.Add"), (figure.clusters, "then"))
    )
    assert set(add.ops) <= set(then.ops)
    program = stage.compile("cpu")
    assert_close([program(x, y, torch.tensor(flag)) for flag in (True, False)], [x + y, x * y])
    with pytest.raises(explorer.GuardError, match="The size n is 3 in x, and 2 in y"):
        program(x, y[:2], torch.tensor(True))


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
