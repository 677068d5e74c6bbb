"""The explorer in real JupyterLab, and a report in a real browser."""

import pytest
from support.displays import BAD, dropped_tail, one_bad_element

import numtoolkit as nt

nbformat = pytest.importorskip("nbformat")
expect = pytest.importorskip("playwright.sync_api").expect

SLOW = 90_000  # ms: a busy machine takes long to start a kernel
KERNEL_STATUS = "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status"


def test_a_report_makes_no_request(browser, tmp_path):
    path = tmp_path / "report.html"
    nt.investigate(dropped_tail(note="<img src=picture.png>")).save(path)
    page, requests, complaints = browser.new_page(), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    page.goto(path.as_uri(), wait_until="networkidle")
    expect(page.locator("h1")).to_have_text("wrong dropped_elements")
    expect(page.get_by_role("img", name="Where the errors are")).to_be_visible()
    expect(page.get_by_text("<img src=picture.png>")).to_be_visible()
    assert (requests, complaints) == ([path.as_uri()], [])
    page.close()


def test_the_explorer_in_jupyterlab(browser, jupyterlab, tmp_path):
    one_bad_element().save(tmp_path / "planted.safetensors")
    source = (
        "import numtoolkit as nt\nnt.investigate(nt.Case.load('planted.safetensors')).explore()"
    )
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source)])
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
    nbformat.write(notebook, tmp_path / "explore.ipynb")
    page = browser.new_page(viewport={"width": 1400, "height": 1500})
    page.set_default_timeout(SLOW)
    page.goto(jupyterlab("explore.ipynb"))
    page.wait_for_function(f"{KERNEL_STATUS} === 'idle'")
    page.evaluate("jupyterapp.commands.execute('notebook:run-all-cells')")
    explorer = page.locator(".nt-explorer")
    plot = explorer.locator(".nt-canvas .plot")

    def shows(text):
        expect(explorer).to_contain_text(text, timeout=SLOW)

    def place(row, column):
        box = plot.bounding_box()
        x, y = (column + 0.5) / 500, (row + 0.5) / 300
        return box["x"] + x * box["width"], box["y"] + y * box["height"]

    def press(tab, button):
        explorer.locator(".lm-TabBar-tab", has_text=tab).click()
        explorer.get_by_role("button", name=button, exact=True).click()

    plot.hover()
    page.mouse.click(*place(2, 1))
    shows("Element [0, 0]: 0 ULP")
    page.mouse.click(*place(*BAD))
    shows("Element [137, 411]: +4,096 ULP, outside the budget")

    page.mouse.move(*place(BAD[0] - 5, BAD[1] - 5))
    page.mouse.down()
    page.mouse.move(*place(BAD[0] + 5, BAD[1] + 5))
    page.mouse.up()
    shows("One cell is one element.")
    expect(explorer.locator(".nt-canvas").get_by_text("4096", exact=True)).to_be_visible()
    page.keyboard.press("ArrowDown")
    shows("Element [138, 411]")

    press("Bisect", "Bisect")
    shows("from 150,000 input elements to 1")
    press("Save", "Save report")
    shows("Saved")
    smallest = nt.Case.load(tmp_path / "report.html")
    assert smallest.actual.tolist() == [[one_bad_element().actual[BAD]]]
    expect(page.locator(".nt-error, .jp-RenderedText[data-mime-type$=stderr]")).to_have_count(0)
    page.close()
