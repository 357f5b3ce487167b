import pytest
from IPython.core.interactiveshell import InteractiveShell
from playwright.sync_api import sync_playwright
from widgets.lab import jupyter_lab, launched

import explorer

MODEL = """\
import psutil, torch, explorer
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(8, 16), nn.Dropout())
        self.head = nn.Linear(16, 4)

    def forward(self, x):
        hidden = self.encoder(x)
        hidden = torch.tanh(hidden)
        return self.head(hidden)

torch.set_num_threads(1)
torch.manual_seed(0)
model, x = Net().eval(), torch.randn(2, 8)
"""


@pytest.fixture(scope="package")
def playwright():
    with sync_playwright() as started:
        yield started


@pytest.fixture(scope="package")
def browser(playwright):
    with launched(playwright, "chromium") as opened:
        yield opened


@pytest.fixture(scope="package")
def shared_lab(browser, tmp_path_factory):
    with jupyter_lab(browser, tmp_path_factory.mktemp("lab")) as opened:
        opened.run(MODEL)
        yield opened


@pytest.fixture
def lab(shared_lab):
    """An empty notebook whose kernel has `model` and `x`. No test may go to the network."""
    shared_lab.clear()
    shared_lab.errors.clear()
    yield shared_lab
    assert shared_lab.refused == []
    assert [error for error in shared_lab.errors if "blob:" in error] == []  # ours is a blob


@pytest.fixture
def widget(lab):
    """The kernel knows it as `view`."""
    return lab.explore("view = explorer.explore(model, x); view")


@pytest.fixture
def shell(tmp_path, monkeypatch):
    """IPython, in this process."""
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    shell = InteractiveShell.instance()
    shell.run_line_magic("load_ext", "explorer")
    yield shell
    explorer.lazy.shutdown()
    shell.restore_sys_module_state()
    InteractiveShell.clear_instance()
