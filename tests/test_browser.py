"""The pages in a real browser and JupyterLab. They are in one file, to share those two."""

import re
import shutil

import pytest
from support import displays, shown_functions
from support.displays import BAD
from support.layout import layout_faults

import numtoolkit as nt
from numtoolkit._triage import folder as triage
from numtoolkit._triage import worker

pytest.importorskip("jupyterlab")
playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect

from support.jupyterlab import NOTEBOOK, SESSION, SLOW, Lab, serving  # noqa: E402

WIDE, NARROW = {"width": 1100, "height": 900}, {"width": 480, "height": 900}


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        pytest.skip("needs Chromium on PATH: apt-get install chromium")
    with playwright.sync_playwright() as driver:
        launched = driver.chromium.launch(executable_path=chromium)
        yield launched
        launched.close()


@pytest.fixture(scope="module")
def shared_lab(browser, tmp_path_factory):
    with serving(folder := tmp_path_factory.mktemp("lab")) as address:
        page = browser.new_page(viewport=WIDE, permissions=["clipboard-read"])
        yield Lab(page, address, folder)
        page.close()


@pytest.fixture
def lab(shared_lab):
    yield shared_lab
    errors = shared_lab.page.locator(".nt-error, .jp-RenderedText[data-mime-type$=stderr]")
    assert errors.all_inner_texts() == []


def test_the_mouse_and_the_keyboard_select_and_zoom(lab):
    lab.explore(displays.one_bad_element(), seconds=0)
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

    press, canvas = lab.page.keyboard.press, lab.explorer.locator(".nt-canvas")
    lab.button("Show all").focus()
    press("Tab")
    expect(canvas).to_be_focused()
    expect(canvas).to_have_css("outline-style", "solid")
    for keys, text in [
        (["0"], "worst of 5 × 3"),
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
    lab.shows("The reproducer is too long to show here.")
    expect(lab.button("Copy")).to_be_hidden()


def test_wrong_indices_and_stray_writes_are_drawn_and_selected(lab):
    lab.explore(displays.wrong_index())
    lab.page.mouse.click(*lab.place((1, 2), (6, 20)))
    lab.shows("The index at [1, 2]: right")
    lab.page.mouse.click(*lab.place((3, 7), (6, 20)))
    lab.shows(re.compile(r"The index at \[3, 7\]: wrong.*actual\s+5.*right\s+4", re.DOTALL))
    lab.button("output (passed)").click()
    lab.shows("Element [0, 0]: 0 ULP")

    lab.explore(displays.stray_writes())
    for index, text in [((5, 12), "a stray write"), ((5, 9), "inside the view")]:
        lab.page.mouse.click(*lab.place(index, (8, 16)))
        lab.shows(f"Buffer element {list(index)}: {text}")


def test_ties_unjudged_elements_and_samples_are_owned_up_to(lab):
    lab.explore(displays.tied())
    expect(lab.explorer.locator(".nt-title")).to_contain_text(" or ")
    lab.explore(displays.beyond_int8((540, 500)))
    lab.shows("Not judged: 2 elements")
    lab.open("Tolerance")
    lab.shows("0 of 270,000 elements fail")
    expect(lab.explorer).not_to_contain_text("Too tight")
    lab.explorer.get_by_label("atol").fill("1")
    lab.page.keyboard.press("Enter")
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
        lab.open("What if")
        expect(lab.explorer.get_by_label("accumulator")).to_have_value("default")
    finally:
        lab.page.set_viewport_size(WIDE)
    lab.settle()


def test_a_function_shows_its_outputs_source_axes_and_levels(lab):
    lab.explore(shown_functions.flash(1))
    lab.open("Source")
    expect(lab.explorer.locator(".nt-source mark")).to_have_text("places > places[:, None]")
    lab.shows(f"# {shown_functions.MARKUP}")
    lab.open("What if")
    lab.explorer.get_by_label("may round").select_option(index=0)
    expect(lab.explorer.get_by_label("show", exact=True)).to_have_value("error ÷ what-if budget")
    lab.open("Axes")
    charts = lab.explorer.locator(".nt-charts > svg")
    expect(charts).to_have_count(3)
    lab.explorer.get_by_role("button", name=shown_functions.MARKUP).click()
    expect(charts).to_have_count(2)
    expect(lab.explorer.locator("img")).to_have_count(0)

    lab.page.set_viewport_size(NARROW)
    try:
        lab.settle()
        lab.until("document.querySelector('.nt-charts > svg').width.baseVal.value < 360")
        for tab in ("Axes", "Source", "What if", "Element"):
            lab.open(tab)
            assert layout_faults(lab.explorer, scrolling="button") == [], tab
    finally:
        lab.page.set_viewport_size(WIDE)
    lab.settle()


_MODEL = """
import numpy as np
from numtoolkit._results.located import Culprit, CallError, Located

x = np.float32([1, 2, 3])
cases = {op: nt.Case(op, {"x": x}, -x) for op in ("exp", "sqrt")}
culprits = tuple(
    Culprit(op, case, "output", op, lambda case=case: nt.investigate(case, seconds=0))
    for op, case in cases.items()
)
rows = tuple(CallError(name, 0.5, 1.0) for name in ("a", "exp", "b", "c", "sqrt"))
Located(
    culprits, {}, {}, 1.0, {}, (), False, _title="model", _rows=rows, _judged=5, _sampled=0
).explore()
"""


def test_a_click_in_a_models_plot_opens_a_culprit(lab):
    lab.run(_MODEL)  # with no model, since PyTorch takes long to import
    lab.shows("exp(x: float32[3])")
    plot = lab.page.locator(".nt-model .plot")
    plot.click(position={"x": 0.85 * plot.bounding_box()["width"], "y": 20})
    lab.shows("sqrt(x: float32[3])")
    lab.page.get_by_label("culprit", exact=True).select_option("exp")
    lab.shows("exp(x: float32[3])")
    expect(lab.page.locator(".nt-still")).to_be_hidden()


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
    lab.command("docmanager:open", path=NOTEBOOK)
    message = lab.page.get_by_text("Error displaying widget")
    expect(message).to_be_attached(timeout=SLOW)
    expect(message).to_be_hidden()
    expect_only_the_picture()


def test_each_finding_of_a_triage_is_reached_in_its_index(lab, monkeypatch):
    monkeypatch.setattr(triage, "_perform", lambda _, job: worker._reply(job))  # quicker
    (cases := lab.folder / "failures").mkdir()
    displays.dropped_tail().save(cases / "tail.safetensors")
    (case,) = nt.triage(cases).groups[0].cases
    lab.command("docmanager:open", path="failures/triage/index.html")
    index = lab.viewer
    index.locator("summary", has_text="tail.safetensors").click()
    index.get_by_text("Reproducer").click()
    for text in (case.fix, "def test_sum", "Open it from the file browser"):
        expect(index.get_by_text(text)).to_be_visible()
    for link in index.get_by_role("link").all():
        link.click(force=True)
    expect(index.get_by_text(case.fix)).to_be_visible()
    expect(index.get_by_role("link").first).to_have_css("pointer-events", "none")
    lab.command("application:close")
    lab.command("docmanager:open", path=f"failures/triage/{case.report}")
    expect(lab.viewer.get_by_text("From the file tail.safetensors")).to_be_visible()
    lab.command("application:close")


@pytest.fixture(scope="module")
def opened(browser, tmp_path_factory):
    """The page, with what it asked for and what it complained of."""
    path = tmp_path_factory.mktemp("report") / "report.html"
    nt.investigate(displays.dropped_tail(note="<img src=picture.png>", tolerance="torch")).save(
        path
    )
    page, requests, complaints = browser.new_page(), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    page.goto(path.as_uri())
    return page, requests, complaints


def test_a_report_makes_no_request(opened):
    page, requests, complaints = opened
    page.wait_for_load_state("networkidle")
    expect(page.locator("h1")).to_have_text("wrong dropped_elements")
    expect(page.get_by_role("img", name="Where the errors are")).to_be_visible()
    expect(page.get_by_text("<img src=picture.png>")).to_be_visible()
    assert (requests, complaints) == ([page.url], [])


def test_the_reproducer_is_selected_by_a_click_or_downloaded(opened):
    page, *_ = opened
    page.locator("details pre").click()
    selected = page.evaluate("getSelection().toString()")
    with page.expect_download() as download:
        page.get_by_role("link", name="download it").click()
    assert download.value.path().read_text().strip() == selected.strip()
    with pytest.raises(AssertionError, match="got"):
        exec(selected, {"__name__": "__main__"})


@pytest.mark.parametrize("width", [360, 680, 760, 1200])
def test_a_report_can_be_read_at_any_width(opened, width):
    page, *_ = opened
    page.set_viewport_size({"width": width, "height": 700})
    assert layout_faults(page.locator("main"), scrolling=".scroll, pre") == []
    assert page.locator("dd").first.bounding_box()["width"] > min(0.8 * width, 500)
    script = page.locator("details pre")
    assert script.evaluate("pre => pre.scrollWidth <= pre.clientWidth") or width > 700
