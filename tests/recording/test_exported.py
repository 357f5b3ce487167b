"""An ExportedProgram, and a .pt2 file."""

import collections
import dataclasses
import pickle
import zipfile

import pytest
import torch
import torchvision
from oracle import assert_close
from torch import nn
from torch.export import Dim
from torch.utils import _pytree

import explorer
from explorer import ExplorerError, GuardError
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


def saved(folder, function, args, shapes=None):
    model = type("Net", (nn.Module,), {"forward": staticmethod(function)})()
    exported = torch.export.export(model, args, dynamic_shapes=shapes)
    torch.export.save(exported, folder / "saved.pt2")
    return folder / "saved.pt2"


def test_derived_sizes_run_and_are_guarded(tmp_path):
    def function(x, y):
        return x.view(-1, 2).sum(1) + y[1:]

    n = Dim("n", min=3, max=50)
    path = saved(tmp_path, function, (torch.ones(8), torch.ones(5)), [{0: 2 * n}, {0: n + 1}])
    program = explorer.trace(path).compile("cpu", strict=True)
    for size in (3, 7, 50):
        x, y = torch.randn(2 * size), torch.randn(size + 1)
        assert_close(program(x, y), function(x, y))
    wrong = {(9, 5): "multiple of 2", (8, 6): "of y as 5", (4, 3): "least 6", (102, 52): "most 100"}
    for sizes, message in wrong.items():
        with pytest.raises(GuardError):
            program(*map(torch.ones, sizes))
        with pytest.raises(GuardError, match=message):
            explorer.trace(path, *map(torch.ones, sizes))


def test_images_of_any_size_run(tmp_path):
    model = nn.Sequential(nn.Conv2d(1, 2, 3, 2, 1), nn.MaxPool2d(2), nn.Upsample(scale_factor=2))
    free = dict.fromkeys((0, 2, 3), Dim.AUTO)
    exported = torch.export.export(model, (torch.ones(2, 1, 16, 16),), dynamic_shapes=[free])
    torch.export.save(exported, tmp_path / "images.pt2")
    program = explorer.trace(tmp_path / "images.pt2").compile("cpu")
    for shape in ((3, 1, 20, 24), (1, 1, 17, 31)):
        assert_close(program(x := torch.randn(shape)), model(x))


Pair = collections.namedtuple("Pair", "low high")
_pytree._register_namedtuple(Pair, serialized_type_name="tests.Pair")


@dataclasses.dataclass
class Scores:
    total: torch.Tensor
    mask: torch.Tensor | None = None


torch.export.register_dataclass(Scores, serialized_type_name="tests.Scores")


@pytest.mark.parametrize("is_imported", [True, False])
def test_namedtuples_and_dataclasses_keep_their_fields(tmp_path, monkeypatch, is_imported):
    def function(pair):
        both = torch.cat(pair)
        return Pair(pair.low - 1, both[: pair.high.shape[0]]), Scores(both.sum())

    monkeypatch.setattr(Pair, "__module__", "collections")  # so that the examples can be pickled
    monkeypatch.setattr(collections, "Pair", Pair, raising=False)
    shapes = [Pair({0: Dim.AUTO}, {0: Dim.AUTO})]
    path = saved(tmp_path, function, (Pair(torch.ones(3), torch.ones(4)),), shapes)
    for name in () if is_imported else ("tests.Pair", "tests.Scores"):
        monkeypatch.delitem(_pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE, name)
    given = Pair(torch.randn(5), torch.randn(2))
    (pair, scores), expected = explorer.trace(path).compile("cpu")(given), function(given)
    assert pair._fields == Pair._fields and (type(pair) is Pair) == is_imported
    total = scores.total if is_imported else scores["total"]
    assert_close((pair, total), (expected[0], expected[1].total))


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
