"""The examples in the README and docs/ run, and print what the page shows under them.

Each page runs in order, beside a copy of data/. In a shown output, `...` stands for any text.
"""

import doctest
import math
import re
import shlex
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

from numtoolkit._engine.placement import forced_device
from numtoolkit._report import contents

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(r"^ *```(\w*)[^\n]*\n(.*?)^ *```", re.MULTILINE | re.DOTALL)
SHOWN = re.compile(r"\s*```text\n(.*?)^ *```", re.MULTILINE | re.DOTALL)
PATH = re.compile(r"[\w./-]*(?:\.[a-z]\w*|/[a-z_]*)(?=:|$)|^[A-Z]+$")
WRITING_OPTIONS = ("--report", "--output", "--out", "--reproducer")


def commands_in(block):
    for line in block.replace("\\\n", " ").splitlines():
        if re.match(r"(\$ )?(\.venv/bin/|python -m )?numtoolkit ", line):
            words = shlex.split(line.partition("numtoolkit ")[2], comments=True)
            yield words[: next((i for i, w in enumerate(words) if w in (">", "|", "||")), None)]


def needs_the_readers_files(words):
    """Whether it names a file, outside data/, that the page has not made."""
    read = (w for last, w in zip(["", *words], words, strict=False) if last not in WRITING_OPTIONS)
    paths = (path for word in read for path in PATH.findall(word))
    return any(not (path.startswith("data/") or Path(path).exists()) for path in paths)


def reads_as(printed, shown):
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    return doctest.OutputChecker().check_output(shown, printed, flags)


@pytest.mark.filterwarnings("default")  # as for a reader: some examples show a warning
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch, capsys):
    shutil.copytree(ROOT / "data", tmp_path / "data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    if forced_device() == "gpu":  # compiling would use up a report's time to shrink its case
        monkeypatch.setitem(contents._AGAINST_A_DUMP, "seconds", math.inf)
    text, namespace = page.read_text(encoding="utf-8"), {"__name__": "__main__"}
    if ".explore()" in text:
        pytest.importorskip("anywidget")
    for block in BLOCK.finditer(text):
        language, code = block[1], textwrap.dedent(block[2])
        if language == "python":
            line = text.count("\n", 0, block.start(2)) + 1
            script = tmp_path / f"{page.stem}-line-{line}.py"
            script.write_text(code, encoding="utf-8")
            exec(compile(code, script, "exec"), namespace)
            plt.close("all")
            printed, shown = capsys.readouterr().out, SHOWN.match(text, block.end())
            assert shown is None or reads_as(printed, shown[1]), f"{script.name} gives\n{printed}"
        for words in commands_in(code) if language == "sh" else ():
            if not needs_the_readers_files(words):
                command = [sys.executable, "-m", "numtoolkit", *words]
                result = subprocess.run(command, capture_output=True, text=True)
                assert result.returncode in (0, 1), (
                    f"numtoolkit {shlex.join(words)}\n{result.stderr}"
                )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    prose = BLOCK.sub("", page.read_text(encoding="utf-8"))
    targets = re.findall(r"\]\((?!\w+:)([^)#\s]+)", re.sub(r"`[^`\n]*`", "", prose))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_only_commands_on_missing_files_are_passed_over(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("made.npy").touch()
    block = """
numtoolkit investigate data/mistyped.safetensors --report new.html  # a comment
numtoolkit investigate --op cast --input x=made.npy:dtype=bf16 \\
    --param alpha=1/127 --tolerance 0.001,1e-5
numtoolkit compare made.npy yours.bin:dtype=bf16
numtoolkit triage FOLDER
make test
"""
    assert list(map(needs_the_readers_files, commands_in(block))) == [False, False, True, True]
