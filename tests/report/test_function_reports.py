import inspect
import json
import re
from html import unescape

import matplotlib.pyplot as plt
import numpy as np
import pytest
from support.displays import Page
from support.shown_functions import (
    MARKUP,
    attention,
    awkward_functions,
    drawn,
    flash,
    wrong_in_a_helper,
)

import numtoolkit as nt
from numtoolkit._graph.nodes import Origin
from numtoolkit._graph.program import Listing
from numtoolkit._report.source import as_text, excerpts

AWKWARD = awkward_functions()
SUFFIXES = ("html", "md", "json")
STEP = "places > places[:, None]"


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.setattr("numtoolkit._report.contents._AGAINST_A_DUMP", {"calls": 3})  # quicker

    def save(result, suffix, **options):
        result.save(tmp_path / f"report.{suffix}", **options)
        return (tmp_path / f"report.{suffix}").read_text("utf-8")

    return save


@pytest.fixture(scope="module")
def found():
    return nt.investigate(flash(1))


def marked(html):
    return [unescape(text) for text in re.findall("<mark[^>]*>(.*?)</mark>", html)]


def test_the_step_is_marked_and_source_and_names_stay_text(found, saved):
    page, card = saved(found, "html"), found._repr_html_()
    for html, images in ((page, 0), (card, 1)):
        assert marked(html) == [STEP]
        assert f"# {MARKUP}" in Page(html).text
        assert f"output {MARKUP} passed 0 of 48" in Page(html).text
        assert Page(html).count("img") == images
    assert all(f"Error along axis {axis}" in page for axis in range(3))
    assert f"outside the budget<b>{found._check.outside}</b>of 768" in page
    assert "No rounding that a correct kernel may do accounts for these errors." in page

    text = saved(found, "md")
    line, carets = re.search(rf"^({found.step.line} .*)\n(.*)", text, re.MULTILINE).groups()
    assert line[carets.index("^") : len(carets)] == STEP
    assert not re.search(r"(?<!\\)<img", re.sub(r"(?ms)^(`{3,})\w+\n.*?\n\1$", "", text))

    facts = json.loads(saved(found, "json"))
    assert (facts["version"], facts["source"]["text"]) == (1, inspect.getsource(attention))
    assert [one["outside"] > 0 for one in facts["outputs"].values()] == [True, False]


def test_a_step_outside_the_listing_is_shown_by_itself():
    card = nt.investigate(wrong_in_a_helper())._repr_html_()
    assert marked(card) == ["x * 3"]
    assert "return _gate(x) * y In shown_functions.py, outside the function" in Page(card).text


@pytest.mark.parametrize(
    ("source", "step", "shown"),
    [
        ("y = ax * 2 + x * 2", "x * 2", "7  y = ax * 2 + x * 2\n                ^^^^^"),
        ("x * 2 + x * 2", "x * 2", "7  x * 2 + x * 2\n   ^^^^^^^^^^^^^"),
        ("\ty = f(\n\t\tx)", "f( x)", "7  y = f(\n       ^^\n8      x)\n       ^^"),
        ("edited()", "x * 2", "7  edited()\n   ^^^^^^^^"),
    ],
)
def test_the_mark_is_the_step_or_else_its_line(source, step, shown):
    (excerpt,) = excerpts(Listing("f.py", 7, source), Origin(step, "f.py", 7))
    assert as_text(excerpt) == shown


def test_a_long_listing_is_cut_around_the_step_and_no_file_is_read():
    listing = Listing("f.py", 1, "\n".join(f"x{n}" for n in range(1, 500)))
    (excerpt,) = excerpts(listing, Origin("x300", "f.py", 300), 5)
    assert [line.number for line in excerpt.lines] == [298, 299, 300, 301, 302]
    (alone,) = excerpts(None, Origin("a + b", __file__, 1))
    assert as_text(alone) == "1  a + b\n   ^^^^^"
    assert excerpts(None, Origin("built in", "", 0)) == []


def scaled(x, scale):
    offsets = np.float32([3777.25] * 20)
    return x * scale, x + offsets


def by_its_value(x, scale):
    return np.tanh(x) * float(scale[0]), None


@pytest.mark.parametrize("function", [scaled, by_its_value])
@pytest.mark.parametrize("fault", ["unwritten", "doubled", "offset"])
def test_values_can_be_left_out(function, fault, saved):
    x, scale = drawn(16, 20), np.float32([3777.25])
    first, second = function(x, scale)
    first = {
        "unwritten": np.where(np.arange(16)[:, None] < 8, first, scale),
        "doubled": first * 2,
        "offset": function(x + scale, scale)[0],
    }[fault]
    second = None if second is None else np.ones_like(x) * scale
    finding = nt.investigate(
        nt.Case(function, {"x": x, "scale": scale}, (first, second)), seconds=1
    )
    value = re.compile(r"(?<![\d.,])(3,?77|7,?55)\d|0x45[0-9a-f]{6}")
    assert value.search(saved(finding, "json"))
    for suffix in SUFFIXES:
        assert not value.search(re.sub('base64,[^"]*', "", saved(finding, suffix, values=False)))


@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_functions_are_reported_and_plotted(name, saved):
    finding = nt.investigate(AWKWARD[name], seconds=0.2)
    for suffix in SUFFIXES:
        assert finding.verdict in saved(finding, suffix, values=suffix != "html")
    _, ax = plt.subplots()
    for plot in ("heatmap", "histogram", "error_by_magnitude", "error_along_axis"):
        assert getattr(nt.plots, plot)(finding, ax=ax) is ax
    plt.close()


def test_an_output_of_the_wrong_type_is_listed_as_failed():
    x = np.float32([1, 2, 3])
    case = nt.Case(lambda x: (x * x, x + x), {"x": x}, ((x * x).astype(np.float16), x + x))
    text = Page(nt.check(case)._repr_html_()).text
    assert "output 0 failed 0 of 3" in text
    assert "output 1 passed 0 of 3" in text
