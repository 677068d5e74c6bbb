"""A report in a real browser."""

import pytest
from support.displays import dropped_tail
from support.layout import layout_faults

import numtoolkit as nt

expect = pytest.importorskip("playwright.sync_api").expect


@pytest.fixture(scope="module")
def opened(browser, tmp_path_factory):
    """The page, with what it asked for and what it complained of."""
    path = tmp_path_factory.mktemp("report") / "report.html"
    nt.investigate(dropped_tail(note="<img src=picture.png>", tolerance="torch")).save(path)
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
