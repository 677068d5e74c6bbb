"""Cases to draw, and ways to read a page or drive a widget."""

from html.parser import HTMLParser

import ml_dtypes
import numpy as np

import numtoolkit as nt

BAD = (137, 411)


def one_bad_element(shape=(300, 500), at=BAD, **more):
    """Square roots of squares, all exact but one, which is 4,096 ULP too large."""
    roots = np.random.default_rng(0).integers(1025, 2048, shape).astype(np.float32)
    actual = roots.copy()
    actual[at] += 0.5
    return nt.Case("sqrt", {"x": roots * roots}, actual, **more)


def drops_the_tail(x):
    """A planted fault: the last partial tile of 32 is left out."""
    return x[:, : x.shape[1] // 32 * 32].sum(1, dtype=np.float64).astype(np.float32)


def dropped_tail(**more):
    x = np.random.default_rng(1).uniform(1, 2, (24, 100)).astype(np.float32)
    return nt.Case("sum", {"x": x}, drops_the_tail(x), axis=1, **more)


def wrong_index():
    """The right maxima, with the index at [3, 7] one too far."""
    x = np.random.default_rng(4).uniform(1, 2, (6, 20, 9)).astype(np.float32)
    x[3, 7, 4] = 5
    indices = x.argmax(-1)
    indices[3, 7] = 5
    return nt.Case("max", {"x": x}, x.max(-1), indices=indices, axis=-1)


def stray_writes():
    """A right 8 × 10 copy in rows of 16, with a 7 at [2, 10] and -0 over 0 at [5, 12]."""
    x, before = np.ones((8, 10), np.float32), np.zeros((8, 16), np.float32)
    after = before.copy()
    after[:, :10], after[2, 10], after[5, 12] = x, 7, -0.0
    return nt.Case("cast", {"x": x}, destination=nt.Destination(before, after, (8, 10), (16, 1)))


def beyond_int8(shape=(8, 40), **more):
    """A right cast, but for two values that have no right answer."""
    x = np.random.default_rng(5).uniform(-99, 99, shape).astype(np.float32)
    actual = x.astype(np.int8)
    x[0, :2], actual[0, :2] = (300, -999), (1, 2)
    return nt.Case("cast", {"x": x}, actual, **more)


def tied():
    """NaN, as from a maximum that starts at zero, or from subtracting none at all."""
    x = np.random.default_rng(6).uniform(-202, -200, (8, 33)).astype(np.float32)
    return nt.Case("softmax", {"x": x}, x * np.nan)


def inconclusive():
    x = np.random.default_rng(7).standard_normal((1, 4096)).astype(np.float16)
    return nt.Case("sum", {"x": x}, np.zeros(1, np.float16), axis=1, accumulate="float16")


def narrow_sums(**more):
    x = np.random.default_rng(0).uniform(1, 2, (8, 300)).astype(np.float16)
    return nt.Case("sum", {"x": x}, np.cumsum(x, 1)[:, -1], axis=1, **more)


def two_faults():
    """Wrong values, and a stray write after them."""
    x = np.float32([1, 4, 9, 16, 25, 36])
    after = np.float32([*2 * np.sqrt(x), 9, 0])
    return nt.Case("sqrt", {"x": x}, destination=nt.Destination(0 * after, after, (6,)))


def too_long_to_list():
    x = np.random.default_rng(8).uniform(1, 2, 40_000).astype(np.float32)
    return nt.Case("sum", {"x": x}, np.float32(-12345))


def awkward_cases():
    x = np.random.default_rng(2).uniform(1, 2, (2, 3, 4, 5, 6)).astype(np.float32)
    wide = np.array([0, 5e-324, 1e-300, 1.7e308, -1.7e308, np.inf, np.nan])
    long = np.array([2**63 - 1, -(2**63), 7])
    buffer = np.zeros(12, np.float32)
    after = np.float32([1, 0, 1, 0, 1, 9, 0, 0, 0, 0, 0, 0])
    return {
        "nothing wrong": nt.Case("sqrt", {"x": x}, np.sqrt(x), expected=np.sqrt(x)),
        "scalar": nt.Case("sum", {"x": x}, np.float32(3)),
        "0-d input": nt.Case("exp", {"x": np.float32(1)}, np.float32(3)),
        "empty": nt.Case("exp", {"x": x[:0]}, x[:0]),
        "no terms": nt.Case("sum", {"x": x[0, 0, :, :0]}, np.ones((4, 6), "f4"), axis=1),
        "all NaN": nt.Case("exp", {"x": x[0, 0]}, x[0, 0] * np.nan),
        "kept axes": nt.Case("max", {"x": x}, x.min((1, 3), keepdims=True), axis=(1, 3)),
        "indices": nt.Case("argmax", {"x": x[0]}, x[0].argmin(1), axis=1),
        "whole range": nt.Case("cast", {"x": wide}, wide[::-1].astype(">f8")),
        "long integers": nt.Case("cast", {"x": long}, long[::-1].copy()),
        "no right answer": nt.Case("cast", {"x": wide}, np.ones(7, np.int8)),
        "float4": nt.Case("cast", {"x": x[0, 0]}, (x[0, 0] * 2).astype(ml_dtypes.float4_e2m1fn)),
        "matmul": nt.Case("matmul", {"a": x[0, 0], "b": x[0, 0, 0].T}, x[0, 0, :, :, :5].copy()),
        "stray write": nt.Case(
            "cast", {"x": np.ones(3, "f4")}, destination=nt.Destination(buffer, after, (3,), (2,))
        ),
    }


class Page(HTMLParser):
    """The tags of some HTML, and its text as a reader sees it."""

    def __init__(self, html):
        super().__init__()
        self.tags, self._parts = [], []
        self.feed(html)
        self.text = " ".join("".join(self._parts).split())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        self._parts += " " * (tag not in ("b", "code", "span", "mark"))

    def handle_data(self, data):
        if self.lasttag not in ("script", "style"):
            self._parts.append(data)

    def count(self, tag):
        return sum(name == tag for name, _ in self.tags)


class Driver:
    """Works an explorer's controls as the browser would."""

    def __init__(self, explorer):
        self._top, _, self.status, self.tabs = explorer.children
        self._root = explorer

    @property
    def heatmap(self):
        return self._root.children[1]

    @property
    def heading(self):
        return Page(self._top.children[0].value).text

    @property
    def choice(self):
        """Among tensors, if there are several."""
        return next(iter(self._top.children[1:]), None)

    def _descendants(self, widget):
        yield widget
        for child in getattr(widget, "children", ()):
            yield from self._descendants(child)

    def all(self, label):
        return [w for w in self._descendants(self._root) if getattr(w, "description", "") == label]

    def __getitem__(self, label):
        return self.all(label)[0]

    def open(self, title):
        self.tabs.selected_index = self.tabs.titles.index(title)
        panel = self.tabs.children[self.tabs.selected_index]
        return panel if title in ("Source", "Bisect", "Save") else panel.children[0]

    def gesture(self, action, at, **more):
        self.heatmap.canvas._handle_custom_msg({"action": action, "at": list(at), **more}, [])

    def read(self, title):
        """The text of a tab."""
        parts = self._descendants(self.tabs.children[self.tabs.titles.index(title)])
        return Page(" ".join(w.value for w in parts if type(w).__name__ == "HTML")).text
