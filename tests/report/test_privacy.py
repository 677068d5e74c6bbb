"""What saved files keep to themselves: values when asked, and absolute paths always."""

import copy
import json
import re
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.displays import Page, dropped_tail

import numtoolkit as nt
from numtoolkit._cli import main
from numtoolkit._private_paths import file_names, without_folders
from numtoolkit._report.redaction import without_numbers
from numtoolkit._results.investigation import Alternative

X = np.random.default_rng(0).standard_normal((8, 64), np.float32)
S = np.array(1.7342, np.float32)
HERE = str(Path(__file__).parent)
SECRET = re.compile(r"1\.734|0\.576|0\.734|73\.4|3,?777")


def read(path):
    text = path.read_text("utf-8")
    return Page(re.sub("<style.*?</style>", "", text, flags=re.S)).text if "<html" in text else text


def reports(result, folder, suffixes=("html", "md", "json"), **options):
    for suffix in suffixes:
        result.save(folder / f"report.{suffix}", **options)
        yield read(folder / f"report.{suffix}")


def scaled(x, s, cache=HERE):
    return np.tanh(x) * s


def written_out(x):
    return np.tanh(x * 1.7342)


CASES = {
    "a fitted input": lambda: nt.Case(scaled, {"x": X, "s": S}, scaled(X, S) * S),
    "a whole keyword": lambda: nt.Case(scaled, {"x": X}, np.tanh(X), s=3777),
    "a 0-d keyword": lambda: nt.Case(scaled, {"x": X}, np.tanh(X), s=S),
    "a literal": lambda: nt.Case(written_out, {"x": X}, np.tanh(X)),
    "a built-in's keyword": lambda: nt.Case(
        "sum", {"x": X}, X.sum(1), axis=1, alpha=1.7342, note="-A 1.7342", tolerance="torch"
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_no_number_of_the_data_is_left(name, tmp_path):
    found = nt.investigate(CASES[name](), seconds=2)
    assert all(map(SECRET.search, reports(found, tmp_path, ["json"])))
    for text in reports(found, tmp_path, values=False):
        assert found.cause in text
        assert not SECRET.findall(text)


def test_a_sentence_that_no_fault_has_yet_keeps_its_numbers_too(tmp_path):
    said = "it is 3777 too high, or off by 73.4%, with `x*1.7342`, at indices 5 to 7 on axis 0"
    other = (Alternative("wrong_scale", said),)
    texts = dict.fromkeys(("detail", "evidence", "fix"), said)
    found = nt.investigate(dropped_tail())
    found = replace(found, **texts, observations=(said,), alternatives=other, _further=other)
    for text in reports(found, tmp_path, values=False):
        assert not SECRET.findall(text)
        assert "at indices 5 to 7 on axis 0" in text


@settings(derandomize=True, database=None, deadline=None)
@given(
    st.floats(allow_nan=False, allow_infinity=False) | st.integers(-(10**12), 10**12),
    st.sampled_from(["{}", "{:.3g}", "{:,}", "{:.9e}", "{:+.2f}%", "1/{}", "x*{}", "[2,{}]"]),
    st.sampled_from(["it is {} times", "along axis 1, {} is added", "holds {}.", "eps={},"]),
)
def test_a_number_is_left_out_however_it_is_written(number, form, sentence):
    assert not re.search("[2-9]", without_numbers(sentence.format(form.format(number))))


@pytest.mark.parametrize(
    "text",
    [
        "the last 44 of 1,300 elements, as a tile of 128 would leave them",
        "indices 3, 9 to 12 and 40 on axis 2 (line 57: `exp2(layers.7.x)` in float16)",
        "the 2nd largest of the 4-bit values is at index 19",
    ],
)
def test_counts_places_and_names_stay(text):
    assert without_numbers(text) == text


def test_each_cause_has_its_fix_once(tmp_path):
    x = -np.random.default_rng(0).random((16, 300), np.float32)
    actual = x[:, :256].sum(1), x.max(1, initial=0)
    found = nt.investigate(nt.Case(lambda x: (x.sum(1), x.max(1)), {"x": x}, actual))
    assert len(found.causes) == 2
    for text in (*reports(found, tmp_path, ["html", "md"]), Page(found._repr_html_()).text):
        assert re.sub(r"\W", "", found.fix) in re.sub(r"\W", "", text)
        assert text.count(f"For {found.causes[1]}:") == 1


def test_paths_are_cut_and_divisions_are_not():
    assert without_folders(f"in {HERE}/a.py: x /n/d, </b>") == "in a.py: x /n/d, </b>"
    assert without_folders(r"load('C:\\Users\\me\\w.pt')") == "load('w.pt')"
    assert without_folders("https://host/tmp/a") == "https://host/tmp/a"
    names = file_names(["/a/ops.py", r"C:\b\ops.py", "/t/ipykernel_5/77.py"])
    assert list(names.values()) == ["ops.py", "ops.py (2)", "<ipython-input-77>"]


def test_no_saved_file_has_an_absolute_path(tmp_path):
    case = nt.Case(scaled, {"x": X}, np.tanh(X), s=2.5, cache=tmp_path, note=f"from {__file__}")
    case.save(tmp_path / "case.safetensors", origin={"test": f"test[{__file__}]"})
    found = nt.investigate(case)
    assert found.step.file == __file__
    assert len(list(reports(found, tmp_path))) == 3
    nt.Case.load(tmp_path / "report.html").save(tmp_path / "small.safetensors")
    (tmp_path / "damaged.safetensors").write_bytes(b"")
    (tmp_path / "link").symlink_to(tmp_path / "gone")
    assert len(nt.triage(tmp_path, workers=1).skipped) == 2
    for file in filter(Path.is_file, tmp_path.rglob("*")):
        for folder in (HERE, str(tmp_path), sys.prefix):
            assert folder.encode() not in file.read_bytes(), file
    loaded = nt.investigate(nt.Case.load(tmp_path / "case.safetensors"))
    assert (loaded.step.file, loaded.step.line) == ("test_privacy.py", found.step.line)
    assert "def scaled" in Page(loaded._repr_html_()).text


def test_triage_leaves_values_out_and_keeps_namesakes_apart(tmp_path):
    def save(name, function, x):
        nt.Case(function, {"x": x}, function(x) * 1.7342).save(tmp_path / f"{name}.safetensors")

    for name, x in {"a": X, "b": X[:5]}.items():
        save(name, lambda x: np.tanh(x) + x, x)
    save("c", lambda x: np.cumsum(x, -1), X)
    groups = nt.triage(tmp_path, workers=1).groups
    assert [len(group.cases) for group in groups] == [2, 1]
    assert SECRET.search(read(tmp_path / "triage" / "index.json"))
    assert main(["triage", str(tmp_path), "--workers", "1", "--no-values"]) == 1
    for file in filter(Path.is_file, (tmp_path / "triage").rglob("*")):
        assert not SECRET.findall(re.sub("[0-9a-f]{8,}", "", read(file))), file


def test_the_command_leaves_values_out_of_its_report(tmp_path, capsys):
    CASES["a fitted input"]().save(case := tmp_path / "case.safetensors")
    command = ["investigate", str(case), "--no-values"]
    assert main(command) == 2
    assert "Add --report" in capsys.readouterr().err
    assert main([*command, "--report", str(tmp_path / "report.md")]) == 1
    assert not SECRET.findall(read(tmp_path / "report.md"))


def test_a_model_keeps_its_weights(tmp_path):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    reference = torch.nn.Sequential(torch.nn.Linear(64, 4, bias=False), torch.nn.Identity())
    model = copy.deepcopy(reference)
    model[0].weight.data *= 1.7342
    located = nt.locate(model, (torch.tensor(X),), reference=reference, progress=False, seconds=1)
    assert SECRET.search(*reports(located, tmp_path, ["json"]))
    page, data = reports(located, tmp_path, ["html", "json"], values=False)
    assert not SECRET.findall(page + data)
    assert "off by 0.5 to 1," in page
    assert json.loads(data)["culprits"][0]["name"] == "0"
    assert "1.734" in located.culprits[0].finding.detail
