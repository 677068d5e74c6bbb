"""`nt.triage` and its command, on real processes and a real Dask cluster."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support.displays import Page, inconclusive

import numtoolkit as nt
from numtoolkit._cli import main

X = np.random.default_rng(0).random((4, 16)).astype(np.float32)
HOSTILE = '<script>alert("x")</script>'

# The op is traced when a worker opens its case, which is where these faults are planted.
OPS = """
import os, pathlib, time
import numtoolkit as nt

@nt.op
def doubled(m, x, *, fault="none"):
    print("noise")
    marker = pathlib.Path(__file__).with_name("busy")
    if fault == "crash":
        os._exit(7)
    if fault == "stall" and not marker.exists():
        marker.write_text(str(os.getppid()))
        while marker.read_text() == str(os.getppid()):
            time.sleep(0.05)
        os._exit(0)
    return 2 * x
"""


def save_doubled(path, fault):
    @nt.op
    def doubled(m, x, *, fault="none"):
        return 2 * x

    nt.Case(doubled, {"x": X}, 2 * X, fault=fault).save(path)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "ops.py").write_text(OPS)
    cases = tmp_path / "cases"
    (cases / "gpu 1").mkdir(parents=True)
    nt.Case("sqrt", {"x": X}, np.sqrt(X)).save(cases / "healthy.safetensors")
    for name in ("a.safetensors", "gpu 1/a.SafeTensors"):
        case = nt.Case("sum", {"x": X}, X.sum(1) / 2, axis=1)
        case.save(cases / name, origin={"test": f"test_sum[{HOSTILE}]"})
    return cases


def files_by_verdict(result):
    return {(g.op, g.verdict): [case.file for case in g.cases] for g in result.groups}


def test_a_run_is_grouped_indexed_and_resumed(folder, capsys):
    (folder / "<b>cut.safetensors").write_bytes((folder / "a.safetensors").read_bytes()[:-9])
    nt.Case("sqrt", {"x": X}).save(folder / "no_output.safetensors")
    save_doubled(folder / "b_crash.safetensors", "crash")
    save_doubled(folder / "mine.safetensors", "none")
    ops, elsewhere = folder.parent / "ops.py", folder.parent / "elsewhere"
    elsewhere.mkdir()
    inconclusive().save(elsewhere / "wide.safetensors")
    for link, to in {"linked": elsewhere, "again": "gpu 1", "gpu 1/up": "..", "z": "gone"}.items():
        (folder / link).symlink_to(to)

    result = nt.triage(folder, workers=1, imports=[ops])
    assert list(files_by_verdict(result).items()) == [
        (("sum", "wrong"), ["a.safetensors", "gpu 1/a.SafeTensors"]),
        (("sum", "inconclusive"), ["linked/wide.safetensors"]),
        (("doubled", "rounding"), ["mine.safetensors"]),
        (("sqrt", "rounding"), ["healthy.safetensors"]),
    ]
    assert result.groups[0].cause == nt.investigate(nt.Case.load(folder / "a.safetensors")).cause
    cut, crashed, no_output, broken = result.skipped
    assert (broken.file, "link to gone" in broken.reason) == ("z", True)
    assert (cut.file, crashed.file) == ("<b>cut.safetensors", "b_crash.safetensors")
    assert ("status 7" in crashed.reason, "no output" in no_output.reason) == (True, True)
    assert repr(result).startswith("9 cases: 2 wrong, 1 inconclusive, 2 rounding, 4 skipped")

    page = result.index.read_text(encoding="utf-8")
    links = set(re.findall(r'href="(reports/[^"]+)"', page))
    assert [(result.index.parent / link).is_file() for link in links] == [True] * 5
    for case in (case for group in result.groups for case in group.cases):
        report = (result.index.parent / case.report).read_text(encoding="utf-8")
        assert f"From the file {case.file}" in Page(report).text
    assert "sum: too little can be judged" in Page(page).text
    assert "test_sum[&lt;script&gt;" in page
    assert not re.search("<script|<b>cut", page + result._repr_html_())
    written = json.loads(result.index.with_suffix(".json").read_text())
    assert written == result.to_dict() | {"index": "index.html"}

    # Of the findings, one case goes, one changes, one record is damaged, and two stay.
    (elsewhere / "wide.safetensors").unlink()
    (mine := result.index.parent / "reports" / "notes-0123abcd.json").write_text("{}")
    for skipped in result.skipped:
        (folder / skipped.file).unlink()
    nt.Case("sqrt", {"x": X}, X.copy()).save(folder / "healthy.safetensors")
    kept, damaged = (result.index.parent / case.report for case in result.groups[0].cases)
    damaged.with_suffix(".json").write_text("{")
    written = kept.stat().st_mtime_ns
    capsys.readouterr()
    assert main(["triage", str(folder), "--import", str(ops), "--workers", "1", "--json"]) == 1
    facts = json.loads(capsys.readouterr().out)
    assert (facts["counts"], facts["reused"]) == ({"wrong": 3, "rounding": 1}, 2)
    assert kept.stat().st_mtime_ns == written
    listed = {Path(case["report"]).stem for group in facts["groups"] for case in group["cases"]}
    assert {file.stem for file in kept.parent.iterdir()} == {*listed, mine.stem}

    for case in (case for group in facts["groups"] for case in group["cases"]):
        (folder / case["file"]).unlink()
    assert main(["triage", str(folder)]) == 2
    assert [file for file in result.index.parent.rglob("*") if file.is_file()] == [mine]


def test_sigterm_ends_the_workers_too_with_one_line(folder):
    (folder / "stalled").mkdir()
    save_doubled(folder / "stalled" / "a.safetensors", "stall")
    marker = folder.parent / "busy"
    command = [sys.executable, "-m", "numtoolkit", "triage", folder / "stalled"]
    command += ["--import", folder.parent / "ops.py"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            while process.poll() is None and not (marker.exists() and marker.read_text()):
                time.sleep(0.05)
            process.terminate()
            _, err = process.communicate(timeout=60)  # a worker left running would hold the pipe
        finally:
            marker.write_text("")
    assert process.returncode == 143
    assert err.replace("noise\n", "") == "numtoolkit: triage was stopped by SIGTERM.\n"


def test_an_interrupted_run_keeps_what_it_finished(folder, monkeypatch):
    from tqdm.auto import tqdm

    def press_control_c(*_):
        raise KeyboardInterrupt

    command = ["triage", str(folder / "gpu 1"), "--output", str(folder.parent / "out")]
    nt.Case("sqrt", {"x": X}, np.sqrt(X)).save(folder / "gpu 1" / "a.SafeTensors")
    with monkeypatch.context() as patch:
        patch.setattr(tqdm, "update", press_control_c)
        assert main(command) == 130
    assert main(command) == 0
    assert json.loads((folder.parent / "out" / "index.json").read_text())["reused"] == 1


@pytest.mark.filterwarnings("default")  # Dask's own, about the worker that it lost
def test_a_dask_cluster_survives_a_killed_worker(folder):
    distributed = pytest.importorskip("distributed")
    save_doubled(folder / "stalls_once.safetensors", "stall")
    save_doubled(folder / "crashes.safetensors", "crash")
    marker = folder.parent / "busy"
    with (
        ThreadPoolExecutor(1) as background,
        distributed.LocalCluster(
            n_workers=1,  # which its nanny starts again
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
            local_directory=folder.parent / "dask",
        ) as cluster,
    ):
        running = background.submit(
            nt.triage, folder, scheduler=cluster.scheduler_address, imports=folder.parent / "ops.py"
        )
        while not (running.done() or (marker.exists() and marker.read_text())):
            time.sleep(0.05)
        victim = int(marker.read_text())
        assert victim in [nanny.pid for nanny in cluster.workers.values()]
        os.kill(victim, signal.SIGKILL)
        result = running.result(timeout=120)

    assert files_by_verdict(result) == {
        ("sum", "wrong"): ["a.safetensors", "gpu 1/a.SafeTensors"],
        ("doubled", "rounding"): ["stalls_once.safetensors"],
        ("sqrt", "rounding"): ["healthy.safetensors"],
    }
    assert [entry.file for entry in result.skipped] == ["crashes.safetensors"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"folder": "missing"}, "not a folder"),
        ({"folder": "empty"}, "no .safetensors case"),
        ({"workers": 0}, "workers=0"),
        ({"seconds": -1}, "seconds=-1"),
        ({"workers": 2, "scheduler": "tcp://127.0.0.1:8786"}, "leave it out"),
        ({"imports": "no_such_module"}, "Cannot import no_such_module"),
        ({"output": "ops.py"}, "Choose another output"),
    ],
)
def test_bad_input_is_refused_before_any_work(folder, monkeypatch, arguments, message):
    monkeypatch.chdir(folder.parent)
    Path("empty").mkdir()
    with pytest.raises(nt.InputError, match=message):
        nt.triage(**{"folder": folder} | arguments)
    assert not (folder / "triage").exists()
