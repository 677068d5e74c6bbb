"""Every notebook runs from top to bottom.

To run them all and store their new outputs: python tests/test_notebooks.py
"""

import json
import re
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest

from numtoolkit._engine.placement import forced_device
from numtoolkit._ops.definition import PROGRAM_OPS, REGISTRY

nbclient = pytest.importorskip("nbclient")
nbformat = pytest.importorskip("nbformat")

ROOT = Path(__file__).parents[1]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"
WIDGET_STATE = "application/vnd.jupyter.widget-state+json"


def execute(notebook, folder):
    """Raises if a cell does. Widgets catch their own errors, so their state is searched too."""
    resources = {"metadata": {"path": folder}}
    # With the GPU forced, one cell compiles a program for each of 200 casts.
    seconds = 1800 if forced_device() == "gpu" else 300
    options = {"timeout": seconds, "record_timing": False, "coalesce_streams": True}
    nbclient.NotebookClient(notebook, resources=resources, **options).execute()
    widgets = notebook.metadata.pop("widgets", {}).get(WIDGET_STATE, {}).get("state", {})
    states = [widget["state"] for widget in widgets.values()]
    outputs = [out for owner in (*notebook.cells, *states) for out in owner.get("outputs", ())]
    errors = [out["evalue"] for out in outputs if out["output_type"] == "error"]
    errors += [state["value"] for state in states if '"nt-error"' in str(state.get("value"))]
    assert not errors, errors


def refresh(path):
    """A stored widget is dead, so the explorer keeps only its text, and progress bars go."""
    notebook = nbformat.read(path, as_version=4)
    execute(notebook, path.parent)
    for cell in notebook.cells:
        for output in list(cell.get("outputs", ())):
            if output.get("data", {}).pop(WIDGET_VIEW, None) and "execution_count" not in output:
                cell.outputs.remove(output)
    nbformat.write(notebook, path)


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_and_leaves_no_file(path, tmp_path):
    if '"import torch' in path.read_text(encoding="utf-8") and not find_spec("torch"):
        pytest.skip("this notebook needs PyTorch")
    shutil.copytree(ROOT / "data", tmp_path / "data")
    (tmp_path / "notebooks").mkdir()
    before = set(tmp_path.rglob("*"))
    execute(nbformat.read(path, as_version=4), tmp_path / "notebooks")
    assert set(tmp_path.rglob("*")) == before


def test_errors_inside_widgets_are_noticed(tmp_path):
    source = """
import ipywidgets, numpy as np, numtoolkit as nt

with ipywidgets.Output():
    raise RuntimeError("caught by an output widget")

def everything_in(widget):
    yield widget
    for child in getattr(widget, "children", ()):
        yield from everything_in(child)

parts = list(everything_in(nt.compare(np.ones(2), np.zeros(2)).explore()))
next(w for w in parts if getattr(w, "value", None) == "report.html").value = "report.unknown"
next(w for w in parts if getattr(w, "description", None) == "Save report").click()
"""
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source)])
    with pytest.raises(AssertionError, match=r"caught by an output widget.*report\.unknown"):
        execute(notebook, tmp_path)


def test_the_notebooks_are_stored_executed_and_clean():
    assert NOTEBOOKS
    for path in NOTEBOOKS:
        text = path.read_text(encoding="utf-8")
        cells = [cell for cell in json.loads(text)["cells"] if cell["cell_type"] == "code"]
        assert [cell["execution_count"] for cell in cells] == [*range(1, len(cells) + 1)], path
        # Warnings and tracebacks name files on the machine that ran the notebook.
        for mark in (WIDGET_VIEW, WIDGET_STATE, '"stderr"', '"traceback"'):
            assert mark not in text, path
        assert len(text) < 250_000, path


def test_the_first_notebook_lists_the_built_in_ops():
    ops = {name for name, definition in REGISTRY.items() if definition.is_built_in} | {*PROGRAM_OPS}
    text = NOTEBOOKS[0].read_text(encoding="utf-8")
    table = text.partition("| Built-in ops |")[2].partition("###")[0]
    listed = set(re.findall(r"`(\w+)`", table))
    assert "attention" in listed
    assert listed == ops


def test_the_data_is_small_and_has_its_origins():
    files = list(ROOT.glob("data/**/*.safetensors"))
    readme = (ROOT / "data/README.md").read_text(encoding="utf-8")
    assert 0 < sum(file.stat().st_size for file in files) < 5_000_000
    assert [file.name for file in files if f"`{file.stem}`" not in readme] == []


if __name__ == "__main__":
    for path in NOTEBOOKS:
        refresh(path)
        print(path.name)
