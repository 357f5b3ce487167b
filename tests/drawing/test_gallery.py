"""The gallery's finished figures fit their slides, and show all that their options name."""

import runpy

import pytest
from drawing.pictures import GALLERY, SVG, Picture, traced

FINISHED = runpy.run_path(str(GALLERY / "finished.py"))["FINISHED"]
QUICK = ("diffusion", "fpn", "vae")


@pytest.mark.filterwarnings("error::explorer.drawing.FitWarning", "error:The label for")
@pytest.mark.parametrize(
    "name", [x if x in QUICK else pytest.param(x, marks=pytest.mark.long) for x in FINISHED]
)
def test_a_figure_is_finished_in_six_lines(name):
    _, call = FINISHED[name]
    assert len(call.splitlines()[1:-1]) <= 6
    picture = Picture(eval(call, {name: traced(name)}))
    assert picture.least_font >= 16
    assert list(picture.faults()) == [] and picture.missing_edges() == []
    assert not picture.groups("stub")
    formulas = [x for x in picture.root.iter(SVG + "path") if x.get("class") == "math"]
    assert len(formulas) >= call.count("$") // 2
