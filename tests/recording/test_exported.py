"""An ExportedProgram, and a .pt2 file."""

import pickle
import zipfile

import pytest
import torch
import torchvision
from oracle import assert_close
from torch import nn

import explorer
from explorer import ExplorerError
from explorer.command import main


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 4)

    def forward(self, x, *, shift):
        return {"y": self.layer(x).relu().reshape(x.shape[0] * 2, 2) + shift}


@pytest.fixture
def path(tmp_path):
    shapes = {"x": {0: torch.export.Dim("batch")}, "shift": None}
    exported = torch.export.export(
        Net(), (torch.ones(2, 3),), {"shift": torch.ones(2)}, dynamic_shapes=shapes
    )
    torch.export.save(exported, path := tmp_path / "net.pt2")
    return path


def test_a_file_runs_at_any_size_with_its_lines_and_modules(path, capsys):
    program, x, shift = explorer.trace(path).compile("cpu"), torch.randn(5, 3), torch.randn(2)
    assert_close(program(x, shift=shift), torch.export.load(path).module()(x, shift=shift))
    assert any(
        x.module == "layer" and "self.layer(x)" in x.code for x in program.dispatches[0].sources
    )
    view = explorer.explore(path)
    view.run()
    assert view._runs["runs"][0]["agreement"]["ok"]
    view.close()
    assert main(["run", str(path)]) == 0 and "f32[4, 2]" in capsys.readouterr().out


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_opening_a_file_runs_none_of_its_pickles(path, tmp_path):
    trapped, mark = tmp_path / "trapped.pt2", tmp_path / "ran"
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(trapped, "w") as new:
        pickled = [name for name in old.namelist() if name.endswith(".pt")]
        for name in old.namelist():
            new.writestr(name, pickle.dumps(Trap(mark)) if name in pickled else old.read(name))
    assert pickled
    try:
        explorer.trace(trapped, torch.ones(2, 3), shift=torch.ones(2))
    except ExplorerError as error:
        assert "trapped.pt2" in str(error)
    assert not mark.exists()


def test_a_damaged_file_or_one_of_another_kind_is_named(path):
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(ExplorerError, match="damaged"):
        explorer.trace(path)
    torch.save({}, path)
    with pytest.raises(ExplorerError, match=r"checkpoint from torch\.save"):
        explorer.trace(path)


@torch.no_grad()
def test_resnet18_folds_and_links_alike_by_every_route(tmp_path):
    model, x = torchvision.models.resnet18(weights=None).eval(), torch.randn(1, 3, 64, 64)
    torch.export.save(torch.export.export(model, (x,)), tmp_path / "resnet.pt2")
    torch.compiler.reset()
    assert_close(torch.compile(model, backend="explorer")(x), model(x), atol=1e-4, rtol=1e-4)
    wanted = [node.label for node in explorer.trace(model, x).draw().nodes if node.kind != "input"]
    for found in (
        explorer.trace(tmp_path / "resnet.pt2"),
        explorer.dynamo.get_latest_computation(),
    ):
        assert [node.label for node in found.draw().nodes if node.kind != "input"] == wanted
        linked = [any(x.line and x.scopes for x in d.sources) for d in found.lower().dispatches]
        assert sum(linked) >= 0.95 * len(linked)
