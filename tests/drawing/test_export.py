import io
import os
import re
import resource
import signal
import subprocess
import sys
import xml.etree.ElementTree as ET
from pathlib import Path

import pygraphviz
import pytest
import torch
from drawing.pictures import SVG, Picture, traced
from PIL import Image
from torch import nn

import explorer

AWKWARD = ['a"b', "<b>&amp;</b>", "back\\slash\\", "\\N\\n", "重み 𝛼", "it's {a|b}", "]]>"]


@pytest.fixture(scope="module")
def figure():
    return traced("resnet18").draw(fit="slide")


def test_each_format_is_saved_at_the_size_of_the_page(figure, tmp_path):
    assert figure.save(tmp_path / "net.SVG").read_text() == figure.to_svg()
    pdf = figure.save(tmp_path / "net.pdf").read_bytes()
    assert re.search(rb"/MediaBox \[0 0 960 540\]", pdf) and b"/FontFile" in pdf
    image = Image.open(figure.save(tmp_path / "net.png", dpi=144))
    assert image.size == (1920, 1080) and round(image.info["dpi"][0]) == 144
    dot = pygraphviz.AGraph(figure.save(tmp_path / "net.dot"))
    assert len(dot) == len(figure.nodes) and dot.subgraphs()
    assert len(list(tmp_path.iterdir())) == 4


def test_the_svg_needs_no_browser(figure):
    tags = {element.tag.removeprefix(SVG) for element in Picture(figure).root.iter()}
    assert tags == {"svg", "g", "title", "rect", "path", "polygon", "text"}
    image = Image.open(io.BytesIO(figure.to_png(72))).convert("L")
    for x, y, width, height in (node.box for node in figure.nodes):
        assert image.crop((x + 5, y + 3, x + width - 5, y + height - 3)).getextrema()[0] < 100


def test_a_notebook_gets_svg_and_png_that_fit_its_width(figure):
    data, metadata = figure._repr_mimebundle_()
    shrunk = figure.to_svg().replace('"960pt" height="540pt"', '"820" height="461"')
    assert data["image/svg+xml"] == shrunk != figure.to_svg()
    assert data["image/png"].startswith("iVBOR") and metadata["image/png"]["width"] == 820


def test_awkward_names_stay_text():
    model = nn.Sequential()
    for name in AWKWARD:
        model.add_module(name, nn.Linear(4, 4))
    computation = explorer.trace(model, torch.randn(1, 4))
    for name in AWKWARD:
        computation.set_parameter_name(f"{name}.weight", name)
    computation.set_parameter_name("input", "two\nlines\0")
    figure = computation.draw(fold=False, title=AWKWARD[1], overlay={AWKWARD[0]: AWKWARD[2]})
    expected = {*AWKWARD, "two\\nlines\\x00"}
    assert expected <= set(Picture(figure).texts)
    assert list(Picture(figure).faults()) == []
    by_graphviz = pygraphviz.AGraph(string=figure.to_dot()).draw(format="svg", prog="dot")
    assert expected <= {text.text for text in ET.fromstring(by_graphviz).iter(SVG + "text")}
    assert figure.to_pdf().startswith(b"%PDF")


def test_another_process_with_no_dot_writes_the_same_bytes_and_no_local_path(tmp_path):
    script = (
        "import sys; from drawing.pictures import traced\n"
        "for name in ('training', 'unet', 'lstm'):\n"
        "    figure = traced(name).draw(fit='slide')\n"
        "    sys.stdout.buffer.write((figure.to_svg() + figure.to_dot()).encode())"
    )
    tests = Path(__file__).parents[1]
    environment = {
        **os.environ,
        "PATH": str(tmp_path),
        "PYTHONPATH": str(tests),
        "PYTHONHASHSEED": "7",
    }
    theirs = subprocess.check_output([sys.executable, "-c", script], env=environment, cwd=tmp_path)
    figures = [traced(name).draw(fit="slide") for name in ("training", "unet", "lstm")]
    assert theirs.decode() == "".join(x.to_svg() + x.to_dot() for x in figures)
    assert b"models.py:" in theirs
    for folder in (str(tests.parent), sys.prefix):
        assert folder.encode() not in theirs + figures[0].to_pdf() + figures[0].to_png(20)


def test_a_failed_export_leaves_the_old_file_whole(figure, tmp_path):
    path = tmp_path / "net.svg"
    path.write_text("old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))  # as if the disk were full
    try:
        with pytest.raises(explorer.ExplorerError, match="could not be written"):
            figure.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("name", "dpi", "message"),
    [
        ("net.jpeg", 200, r"\.svg, \.pdf, \.png, \.dot"),
        ("missing/net.svg", 200, "folder that exists"),
        ("net.png", 0, "dpi= must be"),
        ("net.png", 1e5, r"at most \d+ dpi"),
    ],
)
def test_a_bad_export_says_why_and_writes_nothing(figure, tmp_path, name, dpi, message):
    with pytest.raises(explorer.ExplorerError, match=message):
        figure.save(tmp_path / name, dpi=dpi)
    assert list(tmp_path.iterdir()) == []
