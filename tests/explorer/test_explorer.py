import re

import numpy as np
import pytest
from support import displays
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
    assert "x[1] 2 0100000000000000 actual -1.5 1011111000000000" in text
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
    driver = explore(displays.narrow_sums())
    driver.open("What if")
    driver["Run"].click()
    driver["accumulator"].value, driver["order"].value = "float16", "serial"
    driver["Run"].click()
    _, yours, default, narrow = driver.open("What if").children[1].value.split("<tr>")[1:]
    assert Page(default).text.split()[3] == "0"  # outside the budget
    assert Page(narrow).text.split()[2:] == Page(yours).text.split()[1:]
    assert driver["show"].value == "what-if error (ULP)"
    driver["accumulator"].label = "default"
    driver["Run"].click()
    assert re.match(r"Element \[\d\] of the what-if kernel .*, within the", driver.read("Element"))
    driver["show"].value = "error (ULP)"
    assert re.match(r"Element \[\d\]: .*, outside the", driver.read("Element"))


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


def test_a_file_is_replaced_only_by_another_button(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "report.html").write_text("mine")
    driver = explore_errors(np.int8([1, 2]))
    name = driver.open("Save").children[0].children[0]
    driver["Save report"].click()
    driver["Save report"].click()
    assert "report.html exists" in driver.read("Save")
    name.value = "other.html"  # which withdraws the offer
    driver["Replace it"].click()
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]
    name.value = "report.html"
    driver["Save report"].click()
    driver["Replace it"].click()
    assert "max error 2 ULP" in (tmp_path / "report.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (displays.tied, ["intermediate_overflow or bad_identity", "Or bad_identity: "]),
        (displays.two_faults, ["stray_write, and also wrong_scale", "Also wrong_scale: "]),
        (displays.beyond_int8, ["with 2 elements not judged", "pass clamp=True"]),
        (displays.inconclusive, ["inconclusive too little", "Leave accumulate out"]),
        (
            lambda: displays.narrow_sums(allow=["narrow_accumulator"]),
            ["rounding only the allowed narrow_accumulator"],
        ),
    ],
)
def test_every_view_is_as_careful_as_the_finding(make, words, tmp_path):
    found = nt.investigate(make())
    found.save(tmp_path / "report.html")
    pages = [(tmp_path / "report.html").read_text("utf-8"), found._repr_html_()]
    for text in (Driver(found.explore()).heading, *(Page(page).text for page in pages)):
        assert [word for word in words if word not in text] == []


def test_an_element_with_no_right_answer_is_not_called_right():
    driver = explore(displays.beyond_int8())
    driver.gesture("pick", (0, 1))
    assert driver.read("Element").startswith("Element [0, 1]: not judged")
    assert "reference" not in driver.read("Element")
    driver["show"].value = "not judged"
    marked = driver.heatmap.layer.worst((range(8), range(40)), 9)
    assert sorted(index for index, _ in marked) == [(0, 0), (0, 1)]
    driver.gesture("pick", (0, 2))
    assert "within the budget" in driver.read("Element")


@pytest.mark.parametrize("has_expected", [False, True])
def test_values_beyond_int8_make_no_tolerance_too_tight(has_expected):
    expected = displays.beyond_int8().actual if has_expected else None
    driver = explore(displays.beyond_int8(expected=expected))
    driver.open("Tolerance")
    text = driver.read("Tolerance")
    assert text.startswith("0 of 320 elements fail")
    assert ("suggests rtol=0, atol=0" in text, "Too tight" in text) == (True, False)
    driver["atol"].value = 1  # which 1% of these values is not above
    assert re.search("get through on these inputs:.* every output 1% too", driver.read("Tolerance"))


def test_a_test_that_wants_saturation_is_told_to_mask_those_values():
    saturated = displays.beyond_int8().actual.copy()
    saturated[0, :2] = 127, -128
    driver = explore(displays.beyond_int8(expected=saturated))
    driver.open("Tolerance")
    text = driver.read("Tolerance")
    assert text.startswith("2 of 320 elements fail")
    assert ("First mask out" in text, "Too tight" in text) == (True, False)
    driver["atol"].value = 1  # those two elements still fail, but catch no fault
    assert re.search("get through on these inputs:.* every output 1% too", driver.read("Tolerance"))


def test_wrong_expected_values_are_blamed_before_the_tolerance():
    x = np.float32([1.75, -2.75, 3.25])
    driver = explore(nt.Case("cast", {"x": x}, np.int8([1, -2, 3]), expected=np.int8([2, -3, 3])))
    driver.open("Tolerance")
    assert "Those values are themselves outside the budget" in driver.read("Tolerance")


def test_what_gets_through_a_sample_is_labelled(monkeypatch):
    monkeypatch.setattr("numtoolkit._tolerance.audit._PLANTED_IN_ROWS", 100)
    driver = explore(dropped_tail(tolerance=(0.5, 0)))
    driver.open("Tolerance")
    assert "on a sample of these rows. The other rows may catch some" in driver.read("Tolerance")


def test_a_stray_write_is_found_by_its_bits():
    driver = explore(displays.stray_writes())
    assert driver.read("Element").startswith("Buffer element [2, 10]: a stray write")
    driver["Next worst"].click()
    assert "[5, 12]: a stray write, outside the view, at 92 in the flat" in driver.read("Element")
    driver["Next worst"].click()
    assert driver.heatmap.selected == (2, 10)
    driver.open("Tolerance")
    assert driver.read("Element").startswith("Element [0, 0]: 0 ULP")


def test_a_case_is_not_saved_under_a_reports_name(tmp_path):
    driver = explore(dropped_tail())
    for row in driver.open("Save").children[1:3]:
        name, button = row.children
        name.value = str(tmp_path / "case.HTML")
        button.click()
        assert "End a case&#39;s name in .safetensors" in driver.status.value
    assert not list(tmp_path.iterdir())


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
    assert ("right" if name == "indices" else "correctly rounded") in driver.read("Element")
