import base64
import json
import re
import tracemalloc
from html import unescape
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from support.displays import (
    Page,
    awkward_cases,
    dropped_tail,
    drops_the_tail,
    one_bad_element,
    stray_writes,
    too_long_to_list,
    wrong_index,
)

import numtoolkit as nt
from numtoolkit._engine.evaluation import HOST
from numtoolkit._engine.plans import Room
from numtoolkit._ops.definition import REGISTRY
from numtoolkit._report.cards import card
from numtoolkit._search.findings import describe_change

AWKWARD = awkward_cases()
SAMPLES = Path(__file__).parent / "samples"
SUFFIXES = ("html", "md", "json")
MARKUP = '</script><img src=x onerror="alert(1)"> ```\n# {{ 7 * 7 }} @someone & $x$ \udcff'


@pytest.fixture
def saved(tmp_path):
    def save(result, suffix, **options):
        result.save(tmp_path / f"report.{suffix}", **options)
        return (tmp_path / f"report.{suffix}").read_text("utf-8")

    return save


def strict_json(text):
    return json.loads(text, parse_constant=lambda word: pytest.fail(f"{word} is not JSON"))


def pictures(html):
    addresses = [tag["src"] for name, tag in Page(html).tags if name == "img"]
    return [ElementTree.fromstring(base64.b64decode(a.partition(",")[2])) for a in addresses]


def test_a_page_leads_with_the_finding(saved):
    found = nt.investigate(dropped_tail(tolerance=(0.1, 0)))
    text = Page(saved(found, "html")).text
    order = ["wrong dropped_elements", "Cause", "Evidence", found.fix, "Where the errors are"]
    order += ["Worst elements", found.audit.suggested_line, "Smallest failing case", "def test_"]
    places = [text.index(part) for part in (*order, np.__version__)]
    assert places == sorted(places)


def test_a_colleague_carries_on_from_the_page(saved, tmp_path):
    text = Page(saved(nt.investigate(dropped_tail()), "html")).text
    case = nt.Case.load(tmp_path / "report.html")
    assert case.inputs["x"].size < 100
    assert case.origin["actual"] == "model"
    assert "output came from a model" in text
    again = nt.investigate(case)
    assert again.verdict == "wrong"
    assert "came from a model" in again._repr_html_()


def test_a_live_kernel_gives_the_embedded_output(saved, tmp_path):
    saved(nt.investigate(dropped_tail(), drops_the_tail), "html")
    case = nt.Case.load(tmp_path / "report.html")
    assert case.inputs["x"].size < 100
    assert "actual" not in case.origin
    assert case.actual == drops_the_tail(case.inputs["x"])


def test_a_kernel_that_has_stopped_working_costs_no_report(saved, tmp_path):
    def broken(x):
        raise RuntimeError("device lost")

    assert "dropped_elements" in saved(nt.investigate(dropped_tail(), broken), "html")
    assert not nt.check(nt.Case.load(tmp_path / "report.html")).passed


def test_a_page_carries_the_users_own_op(saved, tmp_path, monkeypatch):
    @nt.op
    def tripled(m, x):
        return 3 * x

    x = np.float32([1, 2, 3, 5])
    html = saved(nt.investigate(nt.Case(tripled, {"x": x}, 6 * x)), "html")
    monkeypatch.delitem(REGISTRY, "tripled")  # as for a colleague
    monkeypatch.chdir(tmp_path)
    *_, script, snippet = map(unescape, re.findall("<pre[^>]*>(.*?)</pre>", html, re.DOTALL))
    assert "It should compute 3*x" in script
    exec(snippet.removesuffix(".explore()"), names := {})
    assert nt.check(names["case"]).outside


@pytest.mark.parametrize("suffix", ["html", "md"])
def test_a_missing_reproducer_is_explained(suffix, saved):
    assert "The reproducer is too long to show" in saved(
        nt.investigate(too_long_to_list(), seconds=0), suffix
    )


def test_faults_outside_the_values_are_counted_among_the_figures(saved):
    assert "| wrong indices | 1 |" in saved(nt.investigate(wrong_index()), "md")
    assert "| stray writes | 2 |" in saved(nt.investigate(stray_writes()), "md")


def test_wrong_indices_are_not_folded_away_under_right_values(saved):
    x = np.random.default_rng(0).standard_normal((40, 100), np.float32)
    for seen, is_open in ((64, True), (100, False)):
        case = nt.Case("max", {"x": x}, x.max(-1), indices=x[:, :seen].argmax(-1), axis=-1)
        html = saved(nt.investigate(case), "html")
        assert ('<details class="output" open>' in html) == is_open


def test_a_case_that_cannot_fit_is_named_instead(saved, tmp_path):
    x = np.random.default_rng(0).uniform(1, 2, 400_000).astype(np.float32)
    html = saved(nt.investigate(nt.Case("sum", {"x": x}, np.float32(12345)), seconds=0), "html")
    assert len(html) < 100_000
    assert "No failing case is small enough" in html
    assert "case.save('report.safetensors')" in Page(html).text
    with pytest.raises(nt.InputError, match="embeds no case"):
        nt.Case.load(tmp_path / "report.html")
    nt.Case("sum", {"x": x}, np.float32(12345)).save(tmp_path / "nightly.safetensors")
    found = nt.investigate(nt.Case.load(tmp_path / "nightly.safetensors"), seconds=0)
    assert "along with it: nightly.safetensors" in Page(saved(found, "html")).text


def test_the_fullest_page_is_under_two_megabytes(saved, tmp_path):
    rng = np.random.default_rng(0)
    x = rng.uniform(-9, 9, 260_000).astype(np.float16)
    actual = rng.integers(0, 1 << 16, x.size, np.uint16).view(np.float16)
    found = nt.investigate(nt.Case("softmax", {"x": x}, actual), seconds=0)
    assert 1_300_000 < len(saved(found, "html").encode()) < 2_000_000
    assert nt.Case.load(tmp_path / "report.html").actual.size == 260_000


def test_a_huge_note_is_cut_short(saved):
    found = nt.investigate(dropped_tail(note="<&`" * 1_000_000))
    assert len(saved(found, "html").encode()) < 2_000_000
    assert len(saved(found, "md")) < 65_536


def test_pictures_stream(saved, monkeypatch):
    monkeypatch.setattr("numtoolkit._engine.threads._MOST_WORKERS", 2)
    monkeypatch.setitem(vars(HOST), "room", Room(1 << 13, 1 << 13))
    actual = np.broadcast_to(np.arange(2048, dtype=np.float32), (1024, 2048))
    saved(nt.compare(actual[:2], actual[:2] + 1), "html")  # templates are compiled once
    comparison = nt.compare(actual, np.broadcast_to(np.float32(3), actual.shape))
    tracemalloc.start()
    saved(comparison, "html")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2 * actual.size  # bytes


def runner_up():
    x = np.random.default_rng(3).uniform(3000, 4000, (16, 40)).astype(np.float32)
    return nt.Case("max", {"x": x}, np.sort(x)[:, -2], axis=1)


def unwritten():
    case = runner_up()
    actual = case.inputs["x"].max(1)
    actual[8:] = 3777.25
    return nt.Case("max", case.inputs, actual, axis=1)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("make", [runner_up, unwritten])
def test_values_can_be_left_out(make, suffix, saved):
    found = nt.investigate(make())
    value = re.compile(r"(?<![\d.,])3\d{3}\.\d|0x45[0-9a-f]{6}")
    assert value.search(found.detail + found.evidence)
    assert value.search(saved(found, suffix))
    text = saved(found, suffix, values=False)
    assert found.cause in text
    assert not value.search(text)
    assert not re.search('numtoolkit-case">[^<]', text)


def test_users_text_stays_text(saved, tmp_path):
    case = dropped_tail(note=MARKUP)
    case.origin = {MARKUP: MARKUP}
    found, shown = nt.investigate(case), MARKUP.replace("\udcff", r"\udcff")

    page = Page(saved(found, "html"))
    assert (page.count("script"), page.count("img")) == (1, 0)
    assert page.text.count(" ".join(shown.split())) == 3
    assert nt.Case.load(tmp_path / "report.html").note == MARKUP

    fences = re.compile(r"^(`{3,})\w+\n.*?\n\1$", re.DOTALL | re.MULTILINE)
    assert saved(found, "md").count(shown) == 3
    assert "onerror" not in fences.sub("", saved(found, "md"))

    assert strict_json(saved(found, "json"))["note"] == MARKUP


def test_a_card_escapes_everything():
    parts = {"verdict": MARKUP, "subtitle": MARKUP, "footer": MARKUP}
    html = card(MARKUP, sections=[(MARKUP, MARKUP)], table=[[MARKUP], [MARKUP]], **parts)
    assert Page(html).text.count("<img src=x") == 8
    assert not Page(html).count("img")


@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_cases_display_and_save(name, saved):
    found = nt.investigate(AWKWARD[name], seconds=0.1)
    assert strict_json(saved(found, "json"))["verdict"] == found.verdict
    assert saved(found, "md").startswith(f"### {found.verdict}")
    for html in (saved(found, "html"), found._repr_html_()):
        assert found.verdict in Page(html).text
        assert not re.search(r'="[^"]*\b(nan|inf)\b', re.sub(r'"data:[^"]*', "", html))
    assert ("passed" if nt.check(found.case) else "failed") in nt.check(found.case)._repr_html_()
    assert found.comparison.dtype in Page(found.comparison._repr_html_()).text


def test_a_card_has_a_heatmap_only_if_there_is_something_to_see():
    (picture,) = pictures(nt.check(one_bad_element())._repr_html_())
    assert "worst: [137, 411], 4,096 ULP" in "".join(picture.itertext())
    assert not pictures(nt.check(AWKWARD["nothing wrong"])._repr_html_())


def test_two_builds_stand_side_by_side():
    faulty = dropped_tail()
    mended = nt.Case("sum", faulty.inputs, faulty.inputs["x"].sum(1), axis=1)
    builds = describe_change(*map(nt.investigate, (mended, faulty)))
    assert "before after verdict rounding wrong" in Page(builds._repr_html_()).text
    assert [picture.get("aria-label") for picture in pictures(builds._repr_html_())] == [
        "before",
        "after",
    ]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_comparison_saves_too(suffix, saved):
    comparison = nt.compare(np.float32([1, 2.75]), np.float32([1, 2]))
    assert "0x40300000" in saved(comparison, suffix.upper())
    assert "0x40300000" not in saved(comparison, suffix, values=False)


@pytest.mark.parametrize(
    ("name", "message"), [("report.pdf", r"End it in \.html"), ("missing/r.md", "folder")]
)
def test_a_bad_name_is_refused(name, message, tmp_path):
    with pytest.raises(nt.InputError, match=message):
        nt.compare(np.ones(2), np.ones(2)).save(tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_a_version_1_page_still_opens():
    case = nt.Case.load(SAMPLES / "report-v1.html")
    assert (case.op, case.params, case.note) == ("sum", {"axis": 1}, "A planted fault.")
    assert case.actual == drops_the_tail(case.inputs["x"])
    assert not nt.check(case).passed


def test_json_keeps_every_key_of_version_1(saved):
    def keys(facts, path=""):
        items = facts.items() if isinstance(facts, dict) else ()
        return {path} | {key for name, fact in items for key in keys(fact, f"{path}/{name}")}

    old = strict_json((SAMPLES / "report-v1.json").read_text())
    new = strict_json(saved(nt.investigate(dropped_tail(tolerance="numpy")), "json"))
    assert keys(old) <= keys(new)
    assert (new["version"], new["cause"]) == (1, old["cause"])
