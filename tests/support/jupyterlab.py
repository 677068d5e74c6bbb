"""A real JupyterLab, and a way to work the explorer in it."""

import json
import os
import secrets
import subprocess
import sys
import time
from contextlib import contextmanager

import nbformat
from playwright.sync_api import expect

SLOW = 90_000  # ms: a busy machine takes long to start a kernel
SESSION = "window.jupyterapp?.shell.currentWidget?.sessionContext?.session"
NOTEBOOK = "explore.ipynb"
# Parts of JupyterLab that no page meets, and that take long to start.
_UNUSED = """celltags completer console csvviewer debugger extensionmanager fileeditor help
    inspector lsp markdownviewer mermaid metadataform pluginmanager running settingeditor
    terminal toc tooltip workspaces"""


@contextmanager
def serving(folder):
    """A server on 127.0.0.1 that sees only `folder`. Gives the address of an empty notebook."""
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell()])
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
    nbformat.write(notebook, folder / NOTEBOOK)
    home, token = folder / ".jupyter", secrets.token_hex(16)
    homes = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR")
    options = [
        "--no-browser",
        "--allow-root",
        "--ip=127.0.0.1",
        "--port=0",
        f"--ServerApp.root_dir={folder}",
        f"--IdentityProvider.token={token}",
        "--LabApp.expose_app_in_browser=True",
        "--LabApp.extension_manager=readonly",
        "--LabApp.news_url=None",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        # Neither is needed, and both start Node.js.
        "--ServerApp.jpserver_extensions=jupyter_lsp=False",
        "--LabApp.tornado_settings={'page_config_data': {'buildCheck': False}}",
    ]
    (settings := home / "lab/user-settings/@jupyterlab/apputils-extension").mkdir(parents=True)
    (settings / "notification.jupyterlab-settings").write_text('{"fetchNews": "false"}')
    (home / "labconfig").mkdir()
    unused = {f"@jupyterlab/{name}-extension": True for name in _UNUSED.split()}
    (home / "labconfig/page_config.json").write_text(json.dumps({"disabledExtensions": unused}))
    log = folder / "server.log"
    with log.open("w") as output:
        server = subprocess.Popen(
            [sys.executable, "-m", "jupyterlab", *options],
            env=os.environ | dict.fromkeys(homes, str(home)),
            stdout=output,
            stderr=output,
        )
    try:
        deadline = time.monotonic() + 60
        while not (found := [f.read_text() for f in home.glob("jpserver-*.json")]) or not found[0]:
            assert server.poll() is None, log.read_text()
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)
        port = json.loads(found[0])["port"]
        yield f"http://127.0.0.1:{port}/lab/tree/{NOTEBOOK}?token={token}"
    finally:
        server.terminate()
        server.wait(30)


class Lab:
    """A notebook of one cell, which explores whatever case it is given."""

    def __init__(self, page, address, folder):
        self.page, self.folder = page, folder
        self.explorer = page.locator(".nt-explorer:not(.nt-model)")
        self.plot = self.explorer.locator(".nt-canvas .plot")
        self.viewer = page.frame_locator(".jp-HTMLViewer iframe:visible")
        page.set_default_timeout(SLOW)
        page.goto(address)
        self.until(SESSION)
        self.command("application:toggle-left-area")

    def until(self, condition):
        self.page.wait_for_function(condition, polling=100)

    def command(self, name, **arguments):
        self.page.evaluate(
            "async c => void await jupyterapp.commands.execute(...c)", [name, arguments]
        )

    def run(self, code):
        self.page.evaluate(
            "s => jupyterapp.shell.currentWidget.model.cells.get(0).sharedModel.setSource(s)",
            f"import numtoolkit as nt\n{code}",
        )
        self.until(f"{SESSION}?.kernel?.status === 'idle'")
        self.command("notebook:run-all-cells")

    def explore(self, case, seconds=None):
        case.save(self.folder / "case.safetensors")
        self.run(f"nt.investigate(nt.Case.load('case.safetensors'), seconds={seconds}).explore()")
        self.shows(repr(case))
        self.settle()

    def settle(self):
        """Until the picture has been drawn for the canvas's width."""
        self.until("""() => {
          const canvas = document.querySelector(".nt-canvas"), svg = canvas?.querySelector("svg");
          return canvas && (!svg || svg.width.baseVal.value === Math.min(canvas.clientWidth, 820));
        }""")

    def shows(self, text):
        expect(self.explorer).to_contain_text(text, timeout=SLOW, use_inner_text=True)

    def open(self, tab):
        self.explorer.locator(".lm-TabBar-tab", has_text=tab).click()

    def button(self, name):
        return self.explorer.locator(f'button:text-is("{name}")')

    def place(self, index, shape):
        self.plot.hover()
        box = self.plot.bounding_box()
        y, x = ((i + 0.5) / size for i, size in zip(index, shape, strict=True))
        return box["x"] + x * box["width"], box["y"] + y * box["height"]
