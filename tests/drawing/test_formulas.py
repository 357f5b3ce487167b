"""Math in the author's text, in each format, and the draw.io file."""

import io
import re
import sys
import xml.etree.ElementTree as ET
from concurrent.futures import ThreadPoolExecutor

import pptx
import pygraphviz
import pytest
import torch
from drawing.pictures import SVG, Picture, traced
from PIL import Image
from torch import nn

import explorer
from explorer.drawing import formulas

MODEL_NAME = r"$\mu$ <b>"


@pytest.fixture(scope="module")
def computation():
    traced = explorer.trace(nn.Sequential(nn.Linear(4, 8), nn.Tanh()), torch.randn(1, 4))
    traced.set_parameter_name("input", MODEL_NAME)
    traced.set_parameter_name("0.bias", "β₁")
    return traced


@pytest.fixture(scope="module")
def figure(computation):
    labels = {
        "0": r"Head $\log \sigma^2$",
        "1": r"$\frac{\alpha}{r} \hat{x}_t$",
        "output": "$5 or $6",
    }
    return computation.draw(labels=labels, title="Two\nlines")


def test_svg_has_outlines_for_the_authors_math_and_text_for_the_models(figure):
    picture = Picture(figure)
    formulas = [x for x in picture.root.iter(SVG + "path") if x.get("class") == "math"]
    assert [x.get("aria-label") for x in formulas] == ["log\u2009σ2", "α/rx̂t"]
    assert {MODEL_NAME, "Head", "$5 or $6", "Two", "lines"} <= set(picture.texts)
    assert figure.nodes[1].label == r"Head $\log \sigma^2$"
    x, y, width, height = (4 * side for side in figure.nodes[2].box)
    image = Image.open(io.BytesIO(figure.to_png(288))).convert("L")
    assert image.crop((x + 12, y + 8, x + width - 12, y + height - 8)).getextrema()[0] < 60


def test_tikz_keeps_the_formula_and_spells_out_greek_letters(figure):
    text = figure.to_tikz()
    assert r"Head $\log \sigma^2$" in text and r"\$\textbackslash{}mu\$" in text
    assert r"\beta" in text and r"\textsubscript{1}" in text and text.isascii()


def test_powerpoint_and_dot_raise_and_lower_real_text(figure):
    [slide] = pptx.Presentation(io.BytesIO(figure.to_bytes("pptx"))).slides
    assert slide.element.xpath("//a:r[a:rPr/@baseline > 0]/a:t/text()") == ["2"]
    assert slide.element.xpath("//a:r[a:rPr/@baseline < 0]/a:t/text()") == ["t"]
    drawn = ET.fromstring(pygraphviz.AGraph(string=figure.to_dot()).draw(format="svg", prog="dot"))
    texts = {text.text: text.get("baseline-shift") for text in drawn.iter(SVG + "text")}
    assert texts["2"] == "super" and {"σ", MODEL_NAME} <= texts.keys()


@pytest.mark.parametrize(
    ("label", "message"),
    [
        (r"$\sigmaa$", "cannot be typeset.*sigmaa"),
        (r"$\input{a}$", "typeset"),
        ("$\beta$", "raw"),
        ("${}$", "no symbol"),
    ],
)
def test_a_bad_formula_is_refused(computation, label, message):
    with pytest.raises(explorer.ExplorerError, match=message):
        computation.draw(labels={"0": label})


def test_drawio_has_the_same_layout_with_attached_edges(figure, tmp_path):
    values = [x.get("value", "") for x in ET.fromstring(figure.to_bytes("drawio")).iter("mxCell")]
    assert any("<i>σ</i><sup>2</sup>" in x for x in values)
    assert any(r"$\mu$ &lt;b&gt;" in x for x in values)

    slide = traced("gpt2").draw(fit="slide")
    cells = list(ET.parse(slide.save(tmp_path / "net.drawio")).iter("mxCell"))
    by_id = {cell.get("id"): cell for cell in cells}
    assert len(by_id) == len(cells)
    attached = [(x.get("source"), x.get("target")) for x in cells if x.get("source")]
    drawn = [(x.get("data-from"), x.get("data-to")) for x in Picture(slide).groups("edge")]
    assert attached == drawn and all(end in by_id for ends in attached for end in ends)
    for node in slide.nodes:
        around = (by_id[node.id], by_id[by_id[node.id].get("parent")])
        places = [x.find("mxGeometry") for x in around if len(x)]
        corner = [sum(float(x.get(axis)) for x in places) for axis in "xy"]
        assert corner == pytest.approx(node.box[:2], abs=0.02)


def test_a_tall_formula_stays_in_its_box_and_clear_of_the_next_line(computation):
    figure = computation.draw(labels={"0": r"$\frac{QK^T}{\sqrt{d_k}}$"})
    root = Picture(figure).root
    [formula] = (x for x in root.iter(SVG + "path") if x.get("class") == "math")
    ys = [float(x) for x in re.findall(r"-?[\d.]+", formula.get("d"))[1::2]]
    [below] = (x for x in root.iter(SVG + "text") if x.text == "β₁")
    assert figure.nodes[1].box.y < min(ys)
    assert max(ys) < float(below.get("y")) - 0.7 * float(below.get("font-size"))


def test_tikz_spells_out_the_symbols_that_pdflatex_does_not_know(computation):
    text = computation.draw(labels={"0": "ℓ ℝ ℒ x′ ⌊𝔼⌋"}).to_tikz()
    assert text.isascii() and all(x in text for x in (r"\ell", r"\mathcal{L}", "amssymb"))


def test_threads_that_typeset_at_once_get_their_own_glyphs():
    typeset, texts = (
        formulas.outline.__wrapped__,
        [f"h_{{t+{n}}}^{x}" for n, x in enumerate("abcdefgh")],
    )
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as threads:
            together = list(threads.map(typeset, texts))
    finally:
        sys.setswitchinterval(interval)
    assert together == list(map(typeset, texts))
