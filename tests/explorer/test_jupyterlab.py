"""The explorer and triage's index in real JupyterLab. The tests share one server and one page."""

import re

import pytest
from support import displays
from support.displays import BAD
from support.layout import layout_faults

import numtoolkit as nt

nbformat = pytest.importorskip("nbformat")
expect = pytest.importorskip("playwright.sync_api").expect

SLOW = 90_000  # ms: a busy machine takes long to start a kernel
SESSION = "window.jupyterapp?.shell.currentWidget?.sessionContext?.session"
WIDE, NARROW = {"width": 1300, "height": 1400}, {"width": 480, "height": 1400}
CELL = "import numtoolkit as nt\nnt.investigate(nt.Case.load('case.safetensors')).explore()"


class Lab:
    """A notebook of one cell, which explores whatever case it is given."""

    def __init__(self, page, folder):
        self.page, self.folder = page, folder
        self.explorer = page.locator(".nt-explorer")
        self.plot = self.explorer.locator(".nt-canvas .plot")

    def command(self, name, **arguments):
        self.page.evaluate(
            "async c => void await jupyterapp.commands.execute(...c)", [name, arguments]
        )

    def explore(self, case):
        case.save(self.folder / "case.safetensors")
        self.page.wait_for_function(f"{SESSION}?.kernel?.status === 'idle'")
        self.command("notebook:run-all-cells")
        self.shows(repr(case))
        self.settle()

    def settle(self):
        """Until the picture has been drawn for the canvas's width."""
        self.page.wait_for_function("""() => {
          const canvas = document.querySelector(".nt-canvas"), svg = canvas?.querySelector("svg");
          return canvas && (!svg || svg.width.baseVal.value === Math.min(canvas.clientWidth, 820));
        }""")

    def shows(self, text):
        expect(self.explorer).to_contain_text(text, timeout=SLOW, use_inner_text=True)

    def open(self, tab):
        self.explorer.locator(".lm-TabBar-tab", has_text=tab).click()

    def button(self, name):
        return self.explorer.get_by_role("button", name=name, exact=True)

    def place(self, index, shape):
        self.plot.hover()
        box = self.plot.bounding_box()
        y, x = ((i + 0.5) / size for i, size in zip(index, shape, strict=True))
        return box["x"] + x * box["width"], box["y"] + y * box["height"]


@pytest.fixture(scope="module")
def shared_lab(browser, jupyterlab, folder):
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(CELL)])
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
    nbformat.write(notebook, folder / "explore.ipynb")
    page = browser.new_page(viewport=WIDE, permissions=["clipboard-read"])
    page.set_default_timeout(SLOW)
    page.goto(jupyterlab("explore.ipynb"))
    page.wait_for_function(SESSION)
    lab = Lab(page, folder)
    lab.command("application:toggle-left-area")
    return lab


@pytest.fixture
def lab(shared_lab):
    yield shared_lab
    errors = shared_lab.page.locator(".nt-error, .jp-RenderedText[data-mime-type$=stderr]")
    assert errors.all_inner_texts() == []


def test_the_mouse_selects_and_zooms(lab):
    lab.explore(displays.one_bad_element())
    mouse, shape = lab.page.mouse, (300, 500)
    mouse.click(*lab.place((2, 1), shape))
    lab.shows("Element [0, 0]: 0 ULP")
    mouse.click(*lab.place(BAD, shape))
    lab.shows("Element [137, 411]: +4,096 ULP, outside the budget")
    start, end = (lab.place((BAD[0] + by, BAD[1] + by), shape) for by in (-5, 5))
    mouse.move(*start)
    mouse.down()
    mouse.move(*end)
    mouse.up()
    expect(lab.explorer.locator(".nt-canvas").get_by_text("4096", exact=True)).to_be_visible()


def test_the_keyboard_does_all_that_the_mouse_does(lab):
    lab.explore(displays.one_bad_element())
    press, canvas = lab.page.keyboard.press, lab.explorer.locator(".nt-canvas")
    lab.button("Show all").focus()
    press("Tab")
    expect(canvas).to_be_focused()
    expect(canvas).to_have_css("outline-style", "solid")
    for keys, text in [
        (["ArrowDown"], "Element [138, 411]"),
        (["Shift+ArrowLeft"], "Element [114, 315]"),  # blocks are 38 × 63
        (["Shift+ArrowRight"], "Element [137, 411]"),
        (["+", "+"], "One cell is one element."),
        (["-"], "Each cell shows the worst of 2 × 1"),
        (["0", "0", "ArrowUp"], "Element [136, 411]"),  # twice, Jupyter's keys for a restart
        (["n"], "Element [137, 411]"),
    ]:
        for key in keys:
            press(key)
        lab.shows(text)
    lab.shows("worst of 5 × 3")
    expect(lab.page.locator(".jp-Dialog")).to_have_count(0)


def test_a_reproducer_is_copied_and_a_double_click_replaces_no_file(lab):
    (report := lab.folder / "report.html").write_text("mine")
    lab.explore(displays.dropped_tail())
    lab.open("Bisect")
    lab.button("Bisect").click()
    lab.button("Copy").click()
    lab.shows("Copied")
    with pytest.raises(AssertionError, match="got"):
        exec(lab.page.evaluate("navigator.clipboard.readText()"), {"__name__": "__main__"})

    lab.open("Save")
    lab.button("Save report").dblclick()
    lab.shows("report.html exists.")
    name = lab.explorer.get_by_role("textbox").nth(1)
    name.fill("case.html")
    expect(lab.button("Replace it")).to_be_hidden()
    lab.button("Save case").click()
    lab.shows("A name that ends in .html is a report's.")
    assert (report.read_text(), (lab.folder / "case.html").exists()) == ("mine", False)
    lab.button("Save report").click()
    lab.button("Replace it").click()
    lab.shows("Saved")
    assert nt.Case.load(report).inputs["x"].size < 100


def test_bisect_says_why_there_is_no_reproducer(lab):
    lab.explore(displays.too_long_to_list())
    lab.open("Bisect")
    lab.button("Bisect").click()
    lab.shows("There is no reproducer. A reproducer would have to list 12,000 values")
    expect(lab.button("Copy")).to_be_hidden()


def test_wrong_indices_and_stray_writes_are_drawn_and_selected(lab):
    lab.explore(displays.wrong_index())
    lab.page.mouse.click(*lab.place((1, 2), (6, 20)))
    lab.shows("The index at [1, 2]: right")
    lab.page.mouse.click(*lab.place((3, 7), (6, 20)))
    lab.shows(re.compile(r"The index at \[3, 7\]: wrong.*actual\s+5.*right\s+4", re.DOTALL))
    lab.button("output").click()
    lab.shows("Element [0, 0]: 0 ULP")

    lab.explore(displays.stray_writes())
    for index, text in [((5, 12), "a stray write"), ((5, 9), "inside the view")]:
        lab.page.mouse.click(*lab.place(index, (8, 16)))
        lab.shows(f"Buffer element {list(index)}: {text}")


def test_ties_and_unjudged_elements_are_owned_up_to(lab):
    lab.explore(displays.tied())
    expect(lab.explorer.locator(".nt-title")).to_contain_text(" or ")
    lab.explore(displays.beyond_int8())
    lab.shows("Not judged: 2 elements")
    lab.open("Tolerance")
    lab.shows("0 of 320 elements fail")
    expect(lab.explorer).not_to_contain_text("Too tight")


def test_what_gets_through_a_large_case_is_said_to_be_of_a_sample(lab):
    lab.explore(displays.one_bad_element((540, 500), tolerance=(0.1, 0)))
    lab.open("Tolerance")
    lab.shows("Faults that would get through on a sample of these rows")


def test_every_tab_can_be_read_in_a_narrow_window(lab):
    lab.page.set_viewport_size(NARROW)
    try:
        lab.explore(displays.dropped_tail())
        for tab, button, text in [
            ("Element", None, "reference"),
            ("Tolerance", None, "The budget suggests"),
            ("What if", "Run", "what-if error"),
            ("Element", None, re.compile("of the what-if kernel .default.: .* within the budget")),
            ("Bisect", "Bisect", "def test_sum"),
            ("Save", "Save case", "case.safetensors exists"),
        ]:
            lab.open(tab)
            if button:
                lab.button(button).click()
            lab.shows(text)
            assert layout_faults(lab.explorer) == [], tab
    finally:
        lab.page.set_viewport_size(WIDE)
    lab.settle()


def test_a_picture_takes_the_place_of_a_dead_explorer(lab):
    def expect_only_the_picture():
        expect(still.get_by_role("img")).to_be_visible(timeout=SLOW)
        expect(still).to_contain_text("Run the cell")
        expect(lab.explorer).to_be_hidden()

    still = lab.page.locator(".nt-still")
    lab.explore(displays.dropped_tail())
    expect(still).to_be_hidden()
    lab.command("docmanager:save")
    lab.page.evaluate(f"{SESSION}.kernel.restart()")
    expect_only_the_picture()
    lab.command("application:close")
    lab.command("docmanager:open", path="explore.ipynb")
    message = lab.page.get_by_text("Error displaying widget")
    expect(message).to_be_attached(timeout=SLOW)
    expect(message).to_be_hidden()
    expect_only_the_picture()


def test_each_finding_of_a_triage_is_reached_in_its_index(lab):
    (cases := lab.folder / "failures").mkdir()
    displays.dropped_tail().save(cases / "tail.safetensors")
    (case,) = nt.triage(cases).groups[0].cases
    lab.command("docmanager:open", path="failures/triage/index.html")
    index = lab.page.frame_locator(".jp-HTMLViewer iframe")
    index.locator("summary", has_text="tail.safetensors").click()
    index.get_by_text("Reproducer").click()
    for text in (case.fix, "def test_sum", "Open it from the file browser"):
        expect(index.get_by_text(text)).to_be_visible()
    for link in index.get_by_role("link").all():
        link.click(force=True)
    expect(index.get_by_text(case.fix)).to_be_visible()
    expect(index.get_by_role("link").first).to_have_css("pointer-events", "none")
    lab.command("application:close")
