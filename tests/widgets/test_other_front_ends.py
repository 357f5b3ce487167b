"""The widget in Firefox, in Notebook 7, and where background updates are dropped, as in Colab."""

import pytest
from playwright.sync_api import expect
from widgets.conftest import MODEL
from widgets.lab import jupyter_lab, launched

pytestmark = pytest.mark.xdist_group("browser")

DROP_WHILE_IDLE = """() => {
    const { kernel } = jupyterapp.shell.currentWidget.sessionContext.session;
    const [handle, running] = [kernel._handleMessage, new Set()];
    window.dropped = 0;
    window.restore = () => (kernel._handleMessage = handle);
    kernel._handleMessage = async function (message) {
        const [type, state] = [message.header.msg_type, message.content.execution_state];
        const parent = message.parent_header.msg_id;
        if (type === "status") running[state === "busy" ? "add" : "delete"](parent);
        if (type === "comm_msg" && !running.size) window.dropped++;
        else await handle.call(this, message);
    };
}"""


def use(lab):
    widget = lab.explore("view = explorer.explore(model, x); view")
    widget.stage("linalg")
    widget.pane(0), widget.pane(1)
    widget.show(0, "source").locator(".line", has_text="torch.tanh").click()
    expect(widget.pane(1).locator(".line.selected").first).to_be_visible()
    lab.wait_until("[op.name for op in view.selection.ops] == ['aten.tanh']")
    widget.root.locator("header .primary").click()
    expect(widget.pane(1)).to_contain_text("atches eager")
    expect(widget.root.locator(".activity")).to_be_hidden()


def test_with_a_front_end_that_drops_what_a_background_thread_sends(lab):
    lab.page.evaluate(DROP_WHILE_IDLE)
    try:
        use(lab)
        assert lab.page.evaluate("dropped") > 0
    finally:
        lab.page.evaluate("restore(), null")


def test_in_notebook_7(browser, tmp_path):
    with jupyter_lab(browser, tmp_path, app="notebook") as lab:
        lab.run(MODEL)
        use(lab)


def test_in_firefox(playwright, tmp_path):
    with launched(playwright, "firefox") as firefox, jupyter_lab(firefox, tmp_path) as lab:
        lab.run(MODEL)
        use(lab)
