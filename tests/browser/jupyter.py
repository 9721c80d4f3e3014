"""A real Jupyter server, and a notebook in it that a test can drive."""

import contextlib
import json
import os
import secrets
import subprocess
import sys
import time
from pathlib import Path

import nbformat

ROOT = Path(__file__).parents[2]
SCREENSHOTS = ROOT / "test-results"
PATIENCE = 60_000  # Milliseconds. The machine may be busy.

_QUIET = {
    "@jupyterlab/apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "@jupyterlab/notebook-extension/tracker": {"windowingMode": "none"},
}


class Server:
    """It listens on the loopback address only, and keeps its settings and notebooks in `folder`."""

    def __init__(self, folder):
        self.folder, self.token = folder, secrets.token_hex(16)
        for plugin, settings in _QUIET.items():
            path = folder / "settings" / f"{plugin}.jupyterlab-settings"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(settings))
        places = {
            "JUPYTER_CONFIG_DIR": "config",
            "JUPYTER_DATA_DIR": "data",
            "JUPYTER_RUNTIME_DIR": "runtime",
            "JUPYTERLAB_SETTINGS_DIR": "settings",
            "JUPYTERLAB_WORKSPACES_DIR": "workspaces",
            "IPYTHONDIR": "ipython",
        }
        flags = [
            *("--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0", f"--ServerApp.root_dir={folder}"),
            f"--IdentityProvider.token={self.token}",
            *("--LabApp.expose_app_in_browser=True", "--JupyterNotebookApp.expose_app_in_browser=True"),
            *("--LabApp.extension_manager=readonly", "--LabApp.news_url=None"),
        ]
        with open(folder / "server.log", "w") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "jupyterlab", *flags],
                env=os.environ | {name: str(folder / place) for name, place in places.items()},
                stdout=log,
                stderr=log,
            )
        self.url = self._wait_for_address()

    def _wait_for_address(self):
        while self.process.poll() is None:
            for info in self.folder.glob("runtime/jpserver-*.json"):
                with contextlib.suppress(ValueError):
                    return json.loads(info.read_text())["url"]
            time.sleep(0.1)
        raise RuntimeError((self.folder / "server.log").read_text())

    def write(self, name, *sources):
        cells = [nbformat.v4.new_code_cell(source.strip("\n")) for source in sources]
        kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
        nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel}), self.folder / name)

    def stop(self):
        self.process.terminate()
        self.process.wait(60)


class Notebook:
    def __init__(self, page, server, name, app="lab/tree", query="&reset"):
        self.page, self.server, self.name = page, server, name
        self.errors = []
        page.on("pageerror", lambda error: self.errors.append(error.stack))
        page.goto(f"{server.url}{app}/{name}?token={server.token}{query}")
        page.locator(".jp-Notebook .jp-Cell").first.wait_for(timeout=PATIENCE)
        page.evaluate("""async () => {
            await jupyterapp.restored;
            window.panel = [...jupyterapp.shell.widgets("main")].find((widget) => widget.sessionContext);
            await panel.sessionContext.ready;
            jupyterapp.shell.collapseLeft();
        }""")

    def command(self, name, **arguments):
        self.page.evaluate(
            "async ([name, args]) => { await jupyterapp.commands.execute(name, args) }", [name, arguments]
        )

    def cell(self, index):
        return self.page.locator(".jp-Notebook .jp-Cell").nth(index)

    def explorer(self, index):
        return self.cell(index).locator(".cl-explorer")

    def activate(self, index):
        self.page.evaluate("(index) => { panel.content.activeCellIndex = index; panel.content.deselectAll() }", index)

    def run(self, index):
        self.page.wait_for_function("panel.sessionContext.session?.kernel?.status === 'idle'", timeout=PATIENCE)
        self.activate(index)
        self.command("notebook:run-cell")
        printed = self.cell(index).locator("[data-mime-type='application/vnd.jupyter.stderr']").all_inner_texts()
        lines = [line for text in printed for line in text.splitlines()]
        assert [line for line in lines if "register_constant()" not in line] == []  # Importing torchao logs that.
        return self.explorer(index)

    def start(self, index):
        """Run a cell, and do not wait for it to end."""
        self.page.wait_for_function("panel.sessionContext.session?.kernel?.status === 'idle'", timeout=PATIENCE)
        self.activate(index)
        self.page.evaluate("() => { jupyterapp.commands.execute('notebook:run-cell') }")
        return self.explorer(index)

    def sources(self):
        return self.page.evaluate("[...panel.model.cells].map((cell) => cell.sharedModel.source)")

    def edit(self, index, source):
        self.page.evaluate("([at, text]) => panel.model.cells.get(at).sharedModel.setSource(text)", [index, source])

    def add(self, source):
        """Append a cell, and return its index."""
        cell = {"cell_type": "code", "source": source.strip("\n")}
        self.page.evaluate("(cell) => { panel.model.sharedModel.addCell(cell) }", cell)
        return self.page.evaluate("panel.model.cells.length - 1")

    def save(self):
        self.page.evaluate("() => panel.context.save()")
        return nbformat.read(self.server.folder / self.name, 4)

    def shut_down(self):
        self.page.evaluate("() => jupyterapp.serviceManager.sessions.shutdownAll()")


@contextlib.contextmanager
def running_notebook(browser, server, name, set_up, width=1280, height=900):
    """One whose first cell has run. Its page must raise no error."""
    page = browser.new_page(viewport={"width": width, "height": height})
    server.write(name, set_up)
    notebook = Notebook(page, server, name)
    notebook.run(0)
    yield notebook
    notebook.shut_down()
    page.context.close()
    assert notebook.errors == []


def pane(explorer, name):
    return explorer.locator(f"[data-pane={name}]")


def press(scope, name):
    scope.get_by_role("button", name=name).first.click()


def more(explorer, item):
    explorer.get_by_role("button", name="More", exact=True).click()
    press(explorer.locator(".cl-menu"), item)


def open_panes(explorer):
    return explorer.locator(".cl-pane").evaluate_all("panes => panes.map((pane) => pane.dataset.pane)")


def marked(explorer, name):
    return pane(explorer, name).locator(".cl-row.cl-marked")


def screenshot(target, name):
    target.screenshot(path=SCREENSHOTS / f"{name}.png")
