"""Importing the package is light, and imports inside it point one way."""

import ast
import pickle
import pydoc
import subprocess
import sys
from pathlib import Path

import numpy as np

import numtoolkit as nt

PACKAGE = Path(nt.__file__).parent
# Each part may import only those after it.
ORDER = """
    __main__ _cli _pytest_plugin __init__ _api _triage _models suites _explorer plots _report
    _hunting _reproducer _shrinking _search _tolerance _faults _hypotheses _measure kernels
    quantised _results _case _vendors _importers _ops _engine _interpreters _graph _files _floats
    _causes _private_paths _wording _errors _environment _process
"""
DEPTH = {name: depth for depth, name in enumerate(ORDER.split())}


def imported_by(path):
    """The top-level parts of the package that a module imports, in functions too."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        for package, part, *_ in (f"{name}.".split(".") for name in names):
            if package == "numtoolkit":
                yield part if part in DEPTH else "__init__"


def test_imports_point_down():
    homes = {p: p.relative_to(PACKAGE).parts[0].removesuffix(".py") for p in PACKAGE.rglob("*.py")}
    upward = [
        f"{path.relative_to(PACKAGE)} imports {part}"
        for path, home in homes.items()
        for part in imported_by(path)
        if part != home and DEPTH[part] <= DEPTH[home]
    ]
    assert upward == []


def test_importing_the_package_loads_no_library():
    script = "import sys, numtoolkit; print(*{'numpy', 'jinja2'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == []


def test_a_result_shows_itself_in_a_process_that_only_unpickled_it():
    errors = nt.compare(np.float32([1, 2]), np.float32([1, 3]))
    script = "import pickle, sys; print(ascii(pickle.load(sys.stdin.buffer)._repr_html_()))"
    card = subprocess.check_output([sys.executable, "-c", script], input=pickle.dumps(errors))
    assert b"2 elements of float32" in card
    assert "save(self, path" in pydoc.render_doc(errors, renderer=pydoc.plaintext)


def test_comparing_and_checking_small_tensors_loads_no_heavy_library(monkeypatch):
    monkeypatch.delenv("NUMTOOLKIT_DEVICE", raising=False)
    script = """
import sys, numpy as np, numtoolkit as nt
x = np.ones(4, np.float32)
nt.compare(x, x), nt.check(nt.Case("sqrt", {"x": x}, x.copy()))
print(*{"jax", "ml_dtypes", "matplotlib", "torch", "IPython", "distributed"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == []


def test_a_command_loads_only_what_it_needs(tmp_path, monkeypatch):
    monkeypatch.delenv("NUMTOOLKIT_DEVICE", raising=False)
    np.save(file := tmp_path / "x.npy", np.ones(4, np.float32))
    script = """
import sys
from numtoolkit._cli import main
status = main()
print(status, *{"jinja2", "PIL", "numtoolkit._faults"} & set(sys.modules), file=sys.stderr)
"""
    command = [sys.executable, "-c", script, "compare", file, file]
    assert subprocess.run(command, capture_output=True, text=True).stderr.split() == ["0"]
