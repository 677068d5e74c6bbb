import re

import pytest
from support.displays import Driver, Page
from support.shown_functions import MARKUP, awkward_functions, flash, wrong_in_a_helper

import numtoolkit as nt

pytest.importorskip("anywidget")

AWKWARD = awkward_functions()


def explore(case, **options):
    return Driver(nt.investigate(case, **options).explore())


@pytest.fixture(scope="module")
def found():
    return nt.investigate(flash(1))


def test_each_output_has_its_own_heatmap_and_panels(found):
    driver = Driver(found.explore())
    assert driver.choice.options == ("output out (failed)", f"output {MARKUP} (passed)")
    assert (driver.heatmap.shape, driver["show"].value) == ((2, 24, 16), "error ÷ budget")
    driver.open("Tolerance")
    assert " of 768 elements fail" in driver.read("Tolerance")
    driver.choice.index = 1
    assert (driver.heatmap.shape, driver.status.value) == ((2, 24), "")
    assert driver.read("Tolerance").startswith("0 of 48 elements fail")
    charts = driver.open("Axes").pictures
    assert re.findall(r'aria-label="Error along axis (\d)', charts) == ["0", "1"]


def test_an_element_lists_what_it_reads(found):
    driver = explore(case := wrong_in_a_helper())
    driver.gesture("pick", (2, 5))
    assert f"x[2, 5] {case.inputs['x'][2, 5]:.9g} " in driver.read("Element")
    driver = Driver(found.explore())
    head, row, column = driver.heatmap.selected
    reads = f"q[{head}, {row}, :] 16 values k[{head}, :, :] 384 values v[{head}, :, {column}] 24"
    assert reads in driver.read("Element")


def test_what_if_holds_an_output_to_each_level():
    driver = explore(flash())
    driver.open("What if")
    table = (
        r"nothing below float32 (\d+) of 768 "
        r"also the operands of products, to float16 0 of 768 judged here"
    )
    outside = int(re.search(table, driver.read("What if"))[1])
    driver["may round"].index = 0
    assert driver.heatmap.layer.count_above(1) == outside > 20
    driver["Next worst"].click()
    assert "outside the budget, if a kernel may round nothing below" in driver.read("Element")
    driver["may round"].index = 1
    assert driver.heatmap.layer.count_above(1) == 0


@pytest.mark.parametrize("name", [*AWKWARD, "loaded"])
def test_every_control_works_on_every_output(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("numtoolkit._explorer.explorer._CALLS", 5)
    flash(1).save("given.safetensors")
    found = nt.investigate(AWKWARD.get(name) or nt.Case.load("given.safetensors"), seconds=0.2)
    driver = Driver(found.explore())

    def press(*labels):
        for button in (button for label in labels for button in driver.all(label)):
            button.click()
            assert driver.status.value == ""

    for option in driver.choice.options if driver.choice else [None]:
        for title in driver.tabs.titles:
            if option:
                driver.choice.value = option
            driver.open(title)
            assert driver.status.value == "", (option, title)
        for field in (*driver.all("show"), *driver.all("may round")):
            for index in range(len(field.options)):
                field.index = index
                assert driver.status.value == ""
                press("Next worst", "Zoom in")
    press("Bisect", "Save report", "Save case", "Save smallest case")
    assert nt.Case.load("report.html").op == found.case.op
    for result in (found, found._check):
        assert Page(result._repr_html_()).count("div")
