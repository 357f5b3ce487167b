"""Each way to write one file leaves it whole, and no more open than it was."""

import os
import resource
import threading

import pytest
import torch

import explorer
from explorer.analysis.performance.charts import Plot
from explorer.command import main
from explorer.files import write_atomically


@pytest.fixture(scope="module")
def writers():
    view = explorer.explore(torch.nn.Linear(3, 2), torch.ones(3))
    view.device = "vmvx"

    def command(path):
        if main(["ir", "softmax.mlir", "-o", str(path)]):
            raise explorer.ExplorerError("File too large")

    return {
        "figure": view.computation.draw().save,
        "plot": Plot(f"<svg>{'<g/>' * 100}</svg>", 9, 9, "A plot").save,
        "handout": view.save_html,
        "command": command,
    }


@pytest.mark.parametrize("kind", ["figure", "plot", "handout", "command"])
def test_a_file_is_replaced_whole_and_keeps_its_mode_and_its_links(writers, kind, tmp_path, capsys):
    path, link = tmp_path / "private.svg", tmp_path / "LINK.SVG"
    path.write_text("earlier")
    path.chmod(0o640)
    link.symlink_to(path)
    writers[kind](link)
    assert link.is_symlink() and path.stat().st_size > 200 and path.stat().st_mode & 0o777 == 0o640

    path.write_text("earlier")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200, limits[1]))
    try:
        with pytest.raises(explorer.ExplorerError, match="File too large"):
            writers[kind](path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_text() == "earlier" and set(tmp_path.iterdir()) == {path, link}


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    writer = threading.Thread(target=write_atomically, args=(pipe, b"text"))
    writer.start()
    assert pipe.read_bytes() == b"text" and pipe.is_fifo()
    writer.join()


@pytest.mark.parametrize("name", ["", "missing/file", "nul\0", "x" * 300])
def test_a_path_that_cannot_be_a_file_is_named(tmp_path, name):
    with pytest.raises(explorer.ExplorerError, match="could not be written"):
        write_atomically(tmp_path / name, b"text")
    assert not list(tmp_path.iterdir())
