"""Runs a real JupyterHub on loopback with the settings of docs/jupyterhub.md, and has two students
run the first lesson in it at once, from a warm cache.

    python scripts/check_hub.py [SCREENSHOT_FOLDER]

It needs `jupyterhub` in this environment, and `configurable-http-proxy` and `chromium` on PATH.
Run as root, it gives each student a user id of their own.
"""

import contextlib
import re
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
from playwright.sync_api import expect, sync_playwright

CHECKOUT, TOOLS = Path(__file__).resolve().parents[1], Path(sys.executable).parent
STUDENTS = {"student1": 61001, "student2": 61002}
PASSWORD = secrets.token_hex(8)
SCAFFOLD = """
import os
from jupyterhub.spawner import SimpleLocalProcessSpawner

class Spawner(SimpleLocalProcessSpawner):
    def make_preexec_fn(self, name):
        def become_student():
            os.makedirs(self.home_dir, 0o700, exist_ok=True)
            os.chdir(self.home_dir)
            if os.geteuid() == 0:
                os.chown(".", uid := {students}[name], uid)
                os.setgroups([]), os.setgid(uid), os.setuid(uid)
        return become_student

c.JupyterHub.spawner_class, c.JupyterHub.authenticator_class = Spawner, "dummy"
c.SimpleLocalProcessSpawner.home_dir_template = "{folder}/{{username}}"
c.Spawner.args, c.Spawner.http_timeout = ["--LabApp.expose_app_in_browser=True"], 180
c.Authenticator.allowed_users, c.DummyAuthenticator.password = set({students}), "{password}"
c.JupyterHub.bind_url, c.JupyterHub.hub_bind_url, c.ConfigurableHTTPProxy.api_url = {urls}
"""
RUN_ALL = """async () => {
    await jupyterapp.restored;
    const { sessionContext } = jupyterapp.shell.currentWidget;
    await sessionContext.ready;
    await sessionContext.session.kernel.info;
    window.finished = jupyterapp.commands.execute("notebook:run-all-cells");
}"""


def free_url() -> str:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"http://127.0.0.1:{server.getsockname()[1]}"


@contextlib.contextmanager
def hub(folder: Path) -> Iterator[tuple[str, psutil.Process]]:
    page = (CHECKOUT / "docs" / "jupyterhub.md").read_text()
    (settings,) = re.findall(r"(?s)```text\n(.*?)```", page)
    settings = settings.replace("/opt/explorer/bin", str(TOOLS)).replace("/srv", str(folder))
    settings = settings.replace("00-contents", "01-first-look")
    urls = [free_url() for _ in range(3)]
    scaffold = SCAFFOLD.format(students=STUDENTS, folder=folder, password=PASSWORD, urls=urls)
    (folder / "jupyterhub_config.py").write_text(scaffold + settings)
    with (log := folder / "hub.log").open("w") as output:
        server = psutil.Popen([TOOLS / "jupyterhub"], cwd=folder, stdout=output, stderr=output)
    try:
        while "JupyterHub is now running" not in log.read_text():
            assert server.poll() is None, log.read_text()
            time.sleep(0.5)
        yield urls[0], server
    finally:
        for process in (*server.children(recursive=True), server):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


def log_in(browser: Any, url: str, name: str) -> Any:
    page = browser.new_page(viewport={"width": 1280, "height": 720})
    page.set_default_timeout(300_000)
    page.goto(url)
    page.get_by_label("Username").fill(name)
    page.get_by_label("Password").fill(PASSWORD)
    page.get_by_label("Password").press("Enter")
    page.wait_for_selector(".jp-Notebook .jp-Cell")
    return page


def main(folder: Path, screenshots: list[str]) -> None:
    folder.chmod(0o755)
    lesson = shutil.copy(CHECKOUT / "notebooks/01-first-look.ipynb", folder)
    warm = [TOOLS / "explorer", "warm", lesson, "--into", folder / "explorer-cache"]
    subprocess.run(warm, check=True)
    with hub(folder) as (url, server), sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        pages = {name: log_in(browser, url, name) for name in STUDENTS}
        for page in pages.values():
            page.evaluate(RUN_ALL)
        for name, page in pages.items():
            page.evaluate("window.finished")
            cells = page.evaluate("jupyterapp.shell.currentWidget.model.toJSON().cells")
            outputs = [output for cell in cells for output in cell.get("outputs", ())]
            assert outputs and not [x for x in outputs if x["output_type"] == "error"], outputs
            index = next(i for i, cell in enumerate(cells) if "widget-view" in str(cell))
            page.evaluate(f"jupyterapp.shell.currentWidget.content.scrollToItem({index}, 'end')")
            expect(page.get_by_role("tab", name="linalg").first).to_be_visible(timeout=120_000)
            for place in screenshots:
                page.screenshot(path=Path(place, f"{name}.png"))
            compiled = list(Path(folder, name).glob(".cache/explorer/*.entry"))
            print(f"{name} ran the lesson, saw the widget, and compiled {len(compiled)} times")
            assert not compiled
        kernels = [x for x in server.children(True) if "ipykernel_launcher" in x.cmdline()]
        print("Megabytes of each kernel:", *(x.memory_full_info().pss // 10**6 for x in kernels))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="explorer-hub-") as scratch:
        main(Path(scratch), sys.argv[1:])
