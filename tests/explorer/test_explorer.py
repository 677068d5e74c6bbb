import numpy as np
import pytest
from support.displays import (
    BAD,
    Driver,
    Page,
    awkward_cases,
    dropped_tail,
    drops_the_tail,
    one_bad_element,
)

import numtoolkit as nt
from numtoolkit._measure import elements

pytest.importorskip("anywidget")

AWKWARD = awkward_cases()


@pytest.fixture(params=["held", "streamed"])
def _either_way(request, monkeypatch):
    if request.param == "streamed":
        monkeypatch.setattr(elements, "MOST_HELD", 0)


def explore(case, kernel=None):
    return Driver(nt.investigate(case, kernel).explore())


def explore_errors(errors):
    return Driver(nt.compare(errors, np.zeros_like(errors)).explore())


@pytest.mark.usefixtures("_either_way")
def test_a_click_finds_the_bad_element_in_or_next_to_its_cell():
    driver = Driver(nt.check(one_bad_element()).comparison.explore())
    driver.gesture("pick", (0, 0))
    assert driver.read("Element").startswith("Element [0, 0]: 0 ULP, within the budget")
    driver.gesture("pick", (BAD[0] + 4, BAD[1] - 2))
    assert driver.read("Element").startswith("Element [137, 411]: +4,096 ULP, outside the budget")


def test_an_element_shows_its_values_and_marks_the_bits_that_differ():
    x, actual = np.float16([9, 2]), np.float16([3, -1.5])
    driver = explore(nt.Case("sqrt", {"x": x}, actual, expected=np.sqrt(x)))
    text = driver.read("Element")
    assert "x 2 0100000000000000 actual -1.5 1011111000000000" in text
    assert "expected 1.4141 0011110110101000 correctly rounded 1.4141 0011110110101000" in text
    assert "reference 1.4142135624 budget ±0.5 ULP" in text
    assert Page(driver.heatmap.detail.value).count("mark") == (0xBE00 ^ 0x3DA8).bit_count()


@pytest.mark.usefixtures("_either_way")
def test_zooming_reaches_single_elements_and_comes_back():
    driver = Driver(nt.check(one_bad_element()).comparison.explore())
    canvas = driver.heatmap.canvas
    for _ in range(3):
        driver["Zoom in"].click()
    top, bottom, left, right = canvas.extent
    assert top <= BAD[0] < bottom < top + 8
    assert left <= BAD[1] < right < left + 12
    assert "One cell is one element. 0 0" in Page(canvas.picture).text
    assert " 4096 " in Page(canvas.picture).text
    for _ in range(4):
        driver["Zoom out"].click()
    assert canvas.extent == [0, 300, 0, 500]
    driver.gesture("frame", (40, 90), to=(10, 9999))
    assert canvas.extent == [10, 41, 90, 500]


def test_an_explorer_still_answers_after_a_newer_one_takes_its_memory(monkeypatch):
    monkeypatch.setattr(elements, "MOST_HELD", 200_000)
    older, newer = (Driver(nt.check(one_bad_element()).comparison.explore()) for _ in range(2))
    assert [bool(driver.heatmap.elements._held) for driver in (older, newer)] == [False, True]
    older.gesture("pick", BAD)
    assert older.read("Element") == newer.read("Element")


def test_only_pooled_cells_go_to_the_browser():
    errors = np.random.default_rng(0).integers(-99, 99, (1500, 1500), np.int8)
    assert len(explore_errors(errors).heatmap.canvas.picture) < 60_000


def test_next_worst_goes_down_the_list_and_brings_the_view_along():
    errors = np.zeros((4, 50, 60), np.int32)
    planted = {(3, 1, 2): -900, (0, 40, 50): 80, (2, 20, 30): -7}
    for index, error in planted.items():
        errors[index] = error
    driver = explore_errors(errors)
    assert driver.heatmap.selected == (3, 1, 2)
    driver["worst over all"].value = False
    driver["Zoom in"].click()
    for index in [*planted][1:] + [*planted][:1]:
        driver["Next worst"].click()
        top, bottom, left, right = driver.heatmap.canvas.extent
        assert driver.heatmap.selected == index
        assert driver["axis 0"].value == index[0]
        assert (top <= index[1] < bottom, left <= index[2] < right) == (True, True)
    driver.gesture("step", (-1, 0))
    driver.gesture("step", (-1, 0))
    assert driver.heatmap.selected == (3, 0, 2)


def test_other_axes_are_pooled_or_slid_over():
    errors = np.zeros((2, 3, 4), np.int32)
    errors[0, 1, 2], errors[1, 1, 2] = 77, -555
    driver = explore_errors(errors)

    def shown():
        return set(Page(driver.heatmap.canvas.picture).text.split()) & {"77", "−555"}

    assert shown() == {"−555"}
    driver["axis 0"].value = 0
    assert shown() == {"77"}
    driver["down"].value = 0
    assert shown() == {"77", "−555"}
    driver["across"].value = 0  # taken, so the two swap
    assert driver.heatmap.canvas.names == ["axis 2", "axis 0"]


@pytest.mark.usefixtures("_either_way")
def test_tolerances_fail_the_elements_that_numpy_would():
    case = dropped_tail()
    expected = case.inputs["x"].sum(1)
    driver = explore(dropped_tail(expected=expected, tolerance="onnx"))
    driver.open("Tolerance")
    assert (driver["rtol"].value, driver["atol"].value) == (1e-3, 1e-7)
    for rtol, atol in [(0.04, 0), (0, 6), (0.02, 3), (0.5, 0)]:
        driver["rtol"].value, driver["atol"].value = rtol, atol
        failing = np.count_nonzero(~np.isclose(case.actual.astype(float), expected, rtol, atol))
        assert driver.read("Tolerance").startswith(f"{failing} of 24 elements fail")
    assert "Faults that would get through" in driver.read("Tolerance")
    driver["rtol"].value = 0
    assert "Too tight" in driver.read("Tolerance")
    assert driver["show"].value == "error ÷ tolerance"


def test_what_if_finds_the_accumulator():
    x = np.random.default_rng(0).uniform(1, 2, (8, 300)).astype(np.float16)
    driver = explore(nt.Case("sum", {"x": x}, np.cumsum(x, 1)[:, -1], axis=1))
    driver["Run"].click()
    driver["accumulator"].value, driver["order"].value = "float16", "serial"
    driver["Run"].click()
    _, yours, default, narrow = driver.open("What if").children[1].value.split("<tr>")[1:]
    assert Page(default).text.split()[3] == "0"  # outside the budget
    assert Page(narrow).text.split()[2:] == Page(yours).text.split()[1:]
    assert driver["show"].value == "what-if error (ULP)"


def test_bisect_then_save(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    driver = explore(dropped_tail(), drops_the_tail)
    driver["Save smallest case"].click()
    assert "Bisect first" in driver.status.value
    progress = []
    driver.open("Bisect").children[0].children[1].observe(progress.append, "value")
    driver["Bisect"].click()
    assert [change["new"].split()[0] for change in (progress[0], progress[-1])] == ["Call", "Done"]
    assert "Shrunk against the kernel" in driver.read("Bisect")
    for label in ("Save report", "Save case", "Save smallest case"):
        driver[label].click()
    names = ("case.safetensors", "smallest.safetensors", "report.html")
    whole, smallest, embedded = (nt.Case.load(name).inputs["x"] for name in names)
    assert whole.size > smallest.size
    assert np.array_equal(smallest, embedded)


def test_a_file_is_replaced_only_at_the_second_press(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "report.html").write_text("mine")
    driver = explore_errors(np.int8([1, 2]))
    driver["Save report"].click()
    assert (tmp_path / "report.html").read_text() == "mine"
    assert "Press again" in driver.read("Save")
    driver["Save report"].click()
    assert "max error 2 ULP" in (tmp_path / "report.html").read_text("utf-8")


def test_an_error_in_a_callback_is_shown_as_text_until_the_next_action():
    def broken(x):
        raise RuntimeError("<b>device lost</b>")

    driver = explore(dropped_tail(), broken)
    driver["Bisect"].click()
    assert "RuntimeError: <b>device lost</b>" in Page(driver.status.value).text
    assert not driver["Bisect"].disabled
    driver.open("Tolerance")
    assert not driver.status.value
    driver["atol"].value = -1
    assert "not negative" in driver.status.value
    driver.gesture("frame", (0, 0))
    assert "KeyError" in driver.status.value


@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_cases_answer_every_control(name):
    found = nt.investigate(AWKWARD[name], seconds=0.1)
    driver, statuses = Driver(found.explore()), []
    driver.status.observe(statuses.append, "value")
    if not found.comparison.size:
        assert (driver.heatmap.value, driver.tabs.titles) == ("The tensor is empty.", ("Save",))
        return
    driver.open("Tolerance")
    for option in driver["show"].options:
        driver["show"].value = option
        for label in ("Next worst", "Zoom in", "Zoom out"):
            driver[label].click()
        driver.gesture("pick", (1, 1))
    assert not statuses
    assert "correctly rounded" in driver.read("Element")
