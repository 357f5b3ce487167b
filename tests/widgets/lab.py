"""A real JupyterLab or Notebook 7 with one open notebook, driven through a real browser."""

import ast
import contextlib
import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from pathlib import Path

import nbformat
import psutil
from playwright.sync_api import expect, sync_playwright

PATIENCE_SECONDS = 300  # only a failure waits this long, however busy the machine is
SCREEN = {"width": 1280, "height": 720}
_BROWSERS = {  # the commands, and Debian's package
    "chromium": (
        ("chromium", "chromium-browser", "google-chrome", "google-chrome-stable"),
        "chromium",
    ),
    "firefox": (("firefox-esr", "firefox"), "firefox-esr"),
}
_SETTINGS = {
    "notebook-extension/tracker": {"windowingMode": "none"},
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "docmanager-extension/plugin": {"autosave": False},
}


def _found_or_installed(names, package):
    """From PATH; else by apt-get, for root."""

    def found():
        return next(filter(None, map(shutil.which, names)), None)

    if not found() and os.geteuid() == 0 and shutil.which("apt-get"):
        quiet = {**os.environ, "DEBIAN_FRONTEND": "noninteractive"}
        subprocess.run(["apt-get", "update"], env=quiet, check=False)
        packages = ["--no-install-recommends", package, "fonts-dejavu-core"]
        subprocess.run(["apt-get", "install", "-y", *packages], env=quiet, check=False)
    return found()


def launched(playwright, name):
    """With no browser of the system's, Playwright installs its own."""
    expect.set_options(timeout=PATIENCE_SECONDS * 1000)
    path, kind = _found_or_installed(*_BROWSERS[name]), getattr(playwright, name)
    if not path and not shutil.which(kind.executable_path):
        subprocess.run([sys.executable, "-m", "playwright", "install", name], check=True)
    # An ordinary Firefox is driven by WebDriver BiDi.
    channel = "moz-firefox" if path and name == "firefox" else None
    return contextlib.closing(kind.launch(executable_path=path, channel=channel))


@contextlib.contextmanager
def chromium():
    with sync_playwright() as playwright, launched(playwright, "chromium") as browser:
        yield browser


class Tab:
    """A page that may load only what starts with `allowed`, and notes all else that it tries."""

    def __init__(self, browser, allowed):
        self.refused, self.errors = [], []
        self.context = browser.new_context(viewport=SCREEN)
        self.context.set_default_timeout(PATIENCE_SECONDS * 1000)
        self.context.route(lambda url: not url.startswith((allowed, "blob:")), self._refuse)
        self.page = self.context.new_page()
        self.page.on("pageerror", lambda error: self.errors.append(f"{error}\n{error.stack}"))

    def _refuse(self, route):
        self.refused.append(route.request.url)
        route.abort()


class Lab(Tab):
    def __init__(self, browser, folder, url, token, path="lab/tree"):
        super().__init__(browser, url)
        self.folder = folder
        if browser.browser_type.name == "chromium":
            self.context.grant_permissions(["clipboard-read", "clipboard-write"])
        self.page.goto(f"{url}{path}/test.ipynb?token={token}")
        self._wait_for_the_kernel()

    def reload(self):
        """Saves the notebook and loads the page again. The kernel goes on."""
        self.page.evaluate("jupyterapp.shell.currentWidget.context.save()")
        self.page.reload()
        self._wait_for_the_kernel()

    def _wait_for_the_kernel(self):
        self.page.wait_for_function(
            "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel"
            "?.connectionStatus === 'connected'"
        )
        self.page.evaluate("jupyterapp.restored.then(() => jupyterapp.shell.collapseLeft())")

    def run(self, code, waits=True):
        """Runs a new cell, by default to its end, and returns it."""
        index = self.page.evaluate(
            """async ([source, waits]) => {
                const notebook = jupyterapp.shell.currentWidget.content;
                const index = notebook.widgets.length;
                notebook.model.sharedModel.insertCell(index, { cell_type: "code", source });
                notebook.activeCellIndex = index;
                notebook.deselectAll();
                const running = jupyterapp.commands.execute("notebook:run-cell");
                if (waits) await running;
                return index;
            }""",
            [code, waits],
        )
        return self.page.locator(".jp-Notebook .jp-Cell").nth(index)

    def run_again(self):
        """Runs the cell that ran last."""
        self.page.evaluate("jupyterapp.commands.execute('notebook:run-cell')")

    def explore(self, code):
        """Runs a cell that shows one widget, and returns the widget."""
        cell = self.run(code)
        outcome = cell.locator(".explorer, [data-mime-type='application/vnd.jupyter.stderr']")
        expect(outcome.first).to_be_attached()
        assert "Traceback" not in cell.locator(".jp-OutputArea").inner_text(), cell.inner_text()
        return Widget(cell.locator(".explorer"))

    def value(self, expression):
        """The value of a Python expression in the kernel, which must be a literal."""
        reply = self.page.evaluate(
            """async (value) => {
                const { kernel } = jupyterapp.shell.currentWidget.sessionContext.session;
                const request = { code: "", silent: true, user_expressions: { value } };
                return (await kernel.requestExecute(request).done).content.user_expressions.value;
            }""",
            f"repr({expression})",
        )
        assert reply["status"] == "ok", f"{reply['ename']}: {reply['evalue']}"
        return ast.literal_eval(ast.literal_eval(reply["data"]["text/plain"]))

    def wait_until(self, expression):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not self.value(f"bool({expression})"):
            assert time.monotonic() < deadline, f"never true: {expression}"
            self.page.wait_for_timeout(100)

    def set_theme(self, name):
        self.page.evaluate(
            "(theme) => jupyterapp.commands.execute('apputils:change-theme', { theme })",
            f"JupyterLab {name.title()}",
        )
        expect(self.page.locator("body")).to_have_attribute(
            "data-jp-theme-light", str(name == "light").lower()
        )
        expect(self.page.locator("#jupyterlab-splash")).to_have_count(0)

    def clear(self):
        self.page.evaluate(
            """() => {
                const { sharedModel } = jupyterapp.shell.currentWidget.content.model;
                sharedModel.deleteCellRange(1, sharedModel.cells.length);
            }"""
        )


class Widget:
    def __init__(self, root):
        self.root = root

    def show(self, position, view):
        """Chooses a pane's view, and returns the pane once it has loaded."""
        self.root.locator(".chooser").nth(position).select_option(view)
        return self.pane(position)

    def pane(self, position):
        pane = self.root.locator(".pane").nth(position)
        expect(pane).to_have_attribute("aria-busy", "false")
        assert not pane.locator(".notice.failed").count(), pane.locator(".notice").inner_text()
        return pane

    def stage(self, name):
        self.root.get_by_role("tab", name=name, exact=True).click()

    def button(self, name):
        return self.root.get_by_role("button", name=name, exact=True)


@contextlib.contextmanager
def jupyter_lab(browser, folder, app="jupyterlab"):
    folder = Path(folder)
    nbformat.write(_empty_notebook(), folder / "test.ipynb")
    for plugin, settings in _SETTINGS.items():
        path = folder / ".settings" / "@jupyterlab" / f"{plugin}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(settings))
    own_folders = {
        **{f"JUPYTER_{x}_DIR": x.lower() for x in ("CONFIG", "DATA", "RUNTIME")},
        **{f"JUPYTERLAB_{x}_DIR": x.lower() for x in ("SETTINGS", "WORKSPACES")},
        "IPYTHONDIR": "ipython",
    }
    environment = {key: str(folder / f".{name}") for key, name in own_folders.items()}
    token = secrets.token_hex()
    command = [
        *(sys.executable, "-m", app, "--no-browser", "--allow-root"),
        *("--ip=127.0.0.1", "--port=0", f"--IdentityProvider.token={token}"),
        *(f"--{x}.expose_app_in_browser=True" for x in ("LabApp", "JupyterNotebookApp")),
        "--LabApp.extension_manager=readonly",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LanguageServerManager.autodetect=False",
    ]
    log = folder / ".server.log"
    with log.open("w") as output:
        server = psutil.Popen(
            command, cwd=folder, env={**os.environ, **environment}, stdout=output, stderr=output
        )
    try:
        url = _address(server, folder / ".runtime", log)
        lab = Lab(browser, folder, url, token, "notebooks" if app == "notebook" else "lab/tree")
        with contextlib.closing(lab.context):
            yield lab
    finally:
        # The server can outlive SIGTERM, and its kernel has a session of its own.
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in (*server.children(recursive=True), server):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        server.wait()


def _empty_notebook():
    kernelspec = {"name": "python3", "display_name": "Python 3", "language": "python"}
    cells = [nbformat.v4.new_code_cell()]
    return nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernelspec})


def _address(server, runtime, log):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        if "is running at" in log.read_text():
            (description,) = runtime.glob("jpserver-*.json")
            return json.loads(description.read_text())["url"]
        time.sleep(0.2)
    raise RuntimeError(f"JupyterLab did not start:\n{log.read_text()}")
