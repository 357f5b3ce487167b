"""A handout holds what was traced, says so, and holds nothing else that the user typed."""

import json
import re

import pytest
import torch

import explorer

START = """\
import explorer, torch
from torch import nn
token = "SECRET token"  # SECRET note
def keep(thing, *_, **__):
    return thing
x = torch.ones(3)
"""
CLASS = """
class Net(nn.Module):
    '''SECRET docstring'''
    def __init__(self):
        super().__init__()
        self.head = keep(nn.Linear(3, 2), token="SECRET")
    def unused(self):
        return "SECRET"
    def forward(self, x):
        # a public comment
        return self.head(x).tanh()
"""
CELLS = {
    "class": (
        CLASS + "view = explorer.explore(Net(), keep(x, 'SECRET'))",
        ["# a public comment", "self.head(x).tanh()"],
        ["Net.forward, lines 15 to 17"],
    ),
    "nested function": (
        "def main():\n  key = 'SECRET'\n  @keep(lambda f: f, 'SECRET')\n"
        "  def gate(x):\n    return sum(x * n for n in (2, 3))\n"
        "  return explorer.explore(gate, x)  # SECRET\nview = main()",
        ["def gate(x):", "return sum(x * n for n in (2, 3))"],
        ["main.gate, lines 10 to 11"],
    ),
    "lambda": (
        "é = 'SECRET'; view = explorer.explore(lambda x: x.sin(), keep(x, 'SECRET'))  # SECRET",
        ["lambda x: x.sin()"],
        ["a lambda, line 7"],
    ),
    "two lambdas": (
        "view = explorer.explore(keep(lambda x: x.sin(), lambda: 'SECRET'), x)",
        ["lambda x: x.sin()"],
        ["lambdas without their strings, line 7"],
    ),
    "no code of its own": ("SECRET = nn.Tanh(); view = explorer.explore(SECRET, x)", [], []),
    "stage": (
        CLASS + "program = explorer.trace(Net(), keep(x, 'SECRET')).compile('vmvx')  # SECRET\n"
        "view = explorer.explore(program.stages['linalg'])",
        ["self.head(x).tanh()"],
        ["Net.forward, lines 15 to 17"],
    ),
    "error of the user's": (
        "def broken(x):\n    y = x.exp()\n    raise KeyError(token)\n"
        "view = explorer.explore(broken, keep(x, 'SECRET'))",
        ["raise KeyError(token)"],
        ["broken, lines 7 to 9"],
    ),
    "error of an op": ("view = explorer.explore(nn.Linear(5, 2), keep(x, 'SECRET'))", [], []),
    "mismatch": (
        "traced = explorer.trace(nn.Tanh(), keep(x, 'SECRET'))\n"
        "view = explorer.explore(traced.compile('vmvx', kernels={'aten.tanh': torch.exp}), x)\n"
        "view.run(); assert not view._runs['runs'][0]['agreement']['ok']",
        [],
        [],
    ),
    "paths": (
        "import os; exec(compile('def far(x): return -x', '/srv/SECRET dir/far.py', 'exec'))\n"
        "def load(x):\n    keep('/mnt/SECRET dir/w.pt', '~/SECRET/v.pt')  # HERE/SECRET/u.pt\n"
        "    return far(x)\nview = explorer.explore(load, x)",
        ["keep('…/w.pt', '…/v.pt')  # …/u.pt"],
        ["load, lines 8 to 10"],
    ),
    "lazy": (
        "%%explore view -d vmvx\n" + CLASS + "def main():\n"
        "    key = 'SECRET'\n"
        "    y = keep(x, f'{key} # SECRET').to('lazy') * 2  # SECRET\n"
        "    pin = 'SECRET'; y = y + 1\n"
        "    return Net().to('lazy')(y)\n"
        "y = main(); z = 'SECRET'\n"
        "explorer.lazy.mark_step()  # SECRET",
        ["# a public comment", 'y = keep(x, "…").to("…") * 2'],
        ["Net.forward, lines 10 to 12", "line 15, without", "line 17, without"],
    ),
}


@pytest.mark.parametrize("kind", CELLS)
def test_only_traced_source_is_published(shell, kind, tmp_path, capsys, monkeypatch):
    cell, shown, listed = CELLS[kind]
    for code in [START, cell] if cell.startswith("%%") else [START + cell]:
        shell.run_cell(code.replace("HERE", str(tmp_path)), store_history=True).raise_error()
    view = shell.user_ns["view"]
    view.device = "vmvx"
    if kind not in ("class", "lazy"):  # for speed
        monkeypatch.setattr(view._workload, "stages", lambda *_: view._workload.first_stages)
    capsys.readouterr()
    view.save_html("page.html")
    page, said = (tmp_path / "page.html").read_text(), capsys.readouterr().out
    assert re.findall(".{0,60}SECRET.{0,20}", page) == [] and str(tmp_path) not in page

    state = json.loads(re.search(r'id="state">(.*?)</script>', page)[1])
    source = next(x for request, x in state["_overview"]["documents"] if request == ["source"])
    assert all(any(code in line for line in source["lines"]) for code in shown) and source["links"]
    pieces = re.findall(r"Source from In\[\d+\]: (.*)", said)
    assert len(pieces) == len(listed) and all(map(str.startswith, pieces, listed)), said
    assert ("RuntimeError: " in said) == (kind == "error of an op")


def test_values_go_in_only_when_they_are_asked_for(tmp_path, capsys):
    view = explorer.explore(torch.nn.Linear(4, 3), torch.randn(2, 4))
    for values in (False, True):
        view.save_html(tmp_path / "page.html", values=values)
        assert ("heat maps" in capsys.readouterr().out) == values
        assert ('[["value",' in (tmp_path / "page.html").read_text()) == values


WITH_CONSTANTS = """func.func @f(%x: tensor<2x2xf32>) -> (tensor<2x2xf32>, tensor<2xi64>) {
  %w = arith.constant dense<[[1.718281, 2.718281],
                             [3.718281, 4.718281]]> : tensor<2x2xf32>
  %b = arith.constant dense_resource<bias> : tensor<2x2xf32>
  %axes = arith.constant dense<[1, 0]> : tensor<2xi64>
  %y = linalg.matmul ins(%x, %w : tensor<2x2xf32>, tensor<2x2xf32>) outs(%b : tensor<2x2xf32>)
    -> tensor<2x2xf32>
  return %y, %axes : tensor<2x2xf32>, tensor<2xi64>
}
{-# dialect_resources: { builtin: { bias: "0x04000000ADDEAA3FADDEAB3FADDEAC3FADDEAD3F" } } #-}
"""


def test_an_opened_files_constants_are_left_out(tmp_path, capsys):
    explorer.explore(WITH_CONSTANTS).save_html(tmp_path / "page.html")
    state = re.search(r'id="state">(.*?)</script>', (tmp_path / "page.html").read_text())[1]
    assert "constants are left out" in capsys.readouterr().out
    documents = {tuple(key[:2]): x for key, x in json.loads(state)["_overview"]["documents"]}
    source = documents["source",]["lines"]
    assert len(source) == WITH_CONSTANTS.count("\n") + 1 and "dense<[1, 0]>" in source[5]
    texts = (line for x in documents.values() for line in x.get("lines", ()))
    labels = (y for x in documents.values() for y in re.findall(">([^<]+)<", x.get("svg", "")))
    bits = f"{torch.tensor(2.718281).view(torch.int32).item():x}"
    assert re.findall(rf"(?i).*(?:\d\.718|ADDEA|{bits}).*", "\n".join([*texts, *labels])) == []
