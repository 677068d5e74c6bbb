"""Investigate a folder's cases in worker processes, and write the index.

A process pool would lose every pending job with one worker, and would import the user's script
again. Dask blames a death on all the tasks that a worker held, so its tasks use processes too.
"""

import hashlib
import json
import os
import re
import sys
import uuid
from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor, as_completed
from contextlib import contextmanager, suppress
from pathlib import Path
from subprocess import PIPE, Popen
from typing import Any, TypeAlias

from numtoolkit._case.op_imports import import_ops
from numtoolkit._engine.threads import progress_bar
from numtoolkit._environment import installed_version
from numtoolkit._errors import InputError, checked_count, checked_seconds
from numtoolkit._files.buffers import checked_path, replacing
from numtoolkit._private_paths import without_folders
from numtoolkit._report.redaction import without_numbers
from numtoolkit._report.templating import render
from numtoolkit._results.triage import Skipped, Triage, TriagedCase, grouped

Message: TypeAlias = dict[str, Any]

_CONNECT_SECONDS = 10
_IDLE: defaultdict[str, list[Any]] = defaultdict(list)  # processes, by run
_STARTED: defaultdict[str, list[Any]] = defaultdict(list)
_MOST_DEFAULT_WORKERS = 8  # each may start JAX on the one GPU
_RECORD = re.compile(rb'\{"[0-9a-f]{64} \[')  # how a record starts


def _perform(run: str, job: Message) -> Message:
    try:
        process = _IDLE[run].pop()
    except IndexError:
        command = [sys.executable, "-m", "numtoolkit._triage.worker"]
        env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONSAFEPATH": "1"}
        process = Popen(command, stdin=PIPE, stdout=PIPE, text=True, env=env)
        _STARTED[run].append(process)
    with suppress(BrokenPipeError):
        print(json.dumps(job), file=process.stdin, flush=True)
    if (reply := process.stdout.readline()).endswith("\n"):
        _IDLE[run].append(process)
        return dict(json.loads(reply))
    process.communicate()
    status = process.returncode
    cause = f"by signal {-status}" if status < 0 else f"with status {status}"
    return {"error": f"Its worker process ended {cause}. If memory ran out, use fewer workers."}


def _stop_all(run: str) -> None:
    """A busy one's answer is no longer wanted. The thread that waits for it sees it end."""
    for process in _IDLE.pop(run, []):
        process.communicate()  # closes its input, at which it ends
    for process in _STARTED.pop(run, []):
        process.terminate()


@contextmanager
def _locally(run: str, workers: int) -> Iterator[Executor]:
    threads = ThreadPoolExecutor(workers)
    try:
        yield threads
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
        _stop_all(run)
        threads.shutdown()
        _stop_all(run)  # any that a thread was just starting, or giving back


@contextmanager
def _on_cluster(run: str, scheduler: str) -> Iterator[Executor]:
    """Dask gives the jobs of a worker that dies to another."""
    try:
        import distributed
    except ImportError:
        raise InputError(
            "A scheduler needs Dask. Install it with: pip install distributed"
        ) from None
    try:
        client = distributed.Client(scheduler, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot reach a Dask scheduler at {scheduler!r}: {error}. Give the address that "
            "`dask scheduler` prints, such as tcp://127.0.0.1:8786."
        ) from None
    with client:
        executor = client.get_executor()
        try:
            yield executor
        finally:
            executor.shutdown(wait=False)  # which cancels what is left
            client.run(_stop_all, run, on_error="ignore")


def triage(
    folder: str | os.PathLike[str],
    *,
    output: str | os.PathLike[str] | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    imports: str | Sequence[str] = (),
    seconds: float | None = None,
    values: bool = True,
) -> Triage:
    """Investigate every `.safetensors` case under `folder`, and group them by op and cause.

    Writes index.html, index.json and a report for each case into `output`, by default the
    subfolder `triage`. Findings are saved as they finish, and a rerun skips unchanged cases.
    A case that cannot be read, or whose process dies, is listed in `.skipped`.

    The work runs in `workers` local processes, or on the Dask `scheduler` at that address, whose
    workers must see both folders. `imports` names the modules or .py files that define your ops.
    `seconds` limits each search for a cause. `values=False` leaves values out of the result and
    of every file, as it does for one report.
    """
    root = _absolute("folder", folder)
    target = root / "triage" if output is None else _absolute("output", output)
    if workers is not None and scheduler is not None:
        raise InputError("`workers` counts local processes. With a scheduler, leave it out.")
    default_workers = min(os.cpu_count() or 1, _MOST_DEFAULT_WORKERS)
    workers = default_workers if workers is None else checked_count("workers", workers)
    modules = map(os.fspath, [imports] if isinstance(imports, str | os.PathLike) else imports)
    settings: dict[str, Any] = {
        "imports": [str(_absolute("imports", m)) if m.endswith(".py") else m for m in modules],
        "seconds": None if seconds is None else checked_seconds(seconds),
        "values": bool(values),
    }
    names, reasons = _case_files(root)
    if not names:
        if output is None and _forget_all_but((), target):  # an earlier run of this very folder
            for stale in ("index.html", "index.json"):
                (target / stale).unlink(missing_ok=True)
        raise InputError(
            f"There is no .safetensors case under {root}. Give the folder that pytest's summary "
            "names, or one that Case.save wrote to."
        )
    stamp = [installed_version("numtoolkit"), seconds, settings["values"]]
    stamp += map(_source_digest, settings["imports"])
    try:
        (target / "reports").mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"Cannot make {target}: {error.strerror}. Choose another output."
        ) from None

    keys, run = {}, uuid.uuid4().hex  # a key stands for a case's bytes and the settings
    for name in names:
        try:
            keys[name] = f"{_digest(root / name)} {stamp}"
        except OSError as error:
            reasons[name] = f"Cannot read it: {error.strerror}."
    reports = {name: target / _report_of(name) for name in keys}
    done = {name: reply for name in keys if (reply := _recorded(reports[name], keys[name]))}
    jobs = [
        {"name": name, "path": str(root / name), "report": str(reports[name]), **settings}
        for name in keys
        if name not in done
    ]
    pool = _locally(run, workers) if scheduler is None else _on_cluster(run, scheduler)
    with pool as executor, progress_bar(True, len(jobs), "case") as progress:
        running = {executor.submit(_perform, run, job): job["name"] for job in jobs}
        for future in as_completed(running):
            name = running[future]
            try:
                reply = future.result()
            except Exception as error:  # as when its Dask workers keep dying
                reply = {"error": f"It could not be run: {type(error).__name__}: {error}"}
            if "error" in reply:
                reasons[name] = reply["error"]
            else:
                done[name] = reply
                _write(reports[name].with_suffix(".json"), json.dumps({keys[name]: reply}))
            progress.update()

    reasons = {name: why.replace(f"{root}{os.sep}", "") for name, why in sorted(reasons.items())}
    shown = without_folders if values else without_numbers
    digests = {name: reply.pop("digest") for name, reply in done.items()}
    for name, reply in done.items():
        reply |= {"file": name, "report": _report_of(name), "causes": tuple(reply["causes"])}
    entries = [TriagedCase(**reply) for reply in done.values()]
    groups = grouped(entries, {name: digest["function"] for name, digest in digests.items()})
    skipped = tuple(Skipped(name, shown(why)) for name, why in reasons.items())
    result = Triage(groups, skipped, len(keys) - len(jobs), target / "index.html", digests)
    _write(target / "index.json", json.dumps(result.to_dict() | {"index": "index.html"}, indent=2))
    _write(result.index, render("triage.html", triage=result, folder=root.name))
    _forget_all_but({reports[name] for name in done}, target)
    return result


def _report_of(name: str) -> str:
    """Return its path from the index. Beside it lies a record: the worker's reply, under a key."""
    readable = re.sub(r"[^A-Za-z0-9_]+", "-", Path(name).stem)[:100]
    return f"reports/{readable}-{hashlib.sha256(os.fsencode(name)).hexdigest()[:8]}.html"


def _recorded(report: Path, key: str) -> Message | None:
    """Return an earlier run's reply, if it is whole and has the same key."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        if report.exists():
            return dict(json.loads(report.with_suffix(".json").read_bytes())[key])
    return None


def _forget_all_but(reports: Collection[Path], target: Path) -> bool:
    """Remove the other reports that a run wrote. Return whether there were any."""
    others = [f for f in target.glob("reports/*.json") if f.with_suffix(".html") not in reports]
    ours = [file for file in others if file.is_file() and _RECORD.match(file.read_bytes())]
    for file in ours:
        file.with_suffix(".html").unlink(missing_ok=True)
        file.unlink()
    return bool(ours)


def _absolute(role: str, path: object) -> Path:
    return Path(checked_path(path, f"`{role}`")).resolve()


def _digest(path: str | Path) -> str:
    # Not the time of the last change, which copying a CI run's artifacts loses.
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _source_digest(module: str) -> str:
    file = import_ops(module).__file__
    return module if file is None else _digest(file)


def _write(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode(errors="backslashreplace"))


def _case_files(root: Path) -> tuple[list[str], dict[str, str]]:
    """Return the cases' paths from `root`, and why each folder could not be searched.

    Links are followed last, so a folder that has two names is searched once, under its own.
    """
    if not root.is_dir():
        raise InputError(f"{root} is not a folder. Give the one in which the cases were saved.")
    files, unread = [], {}
    waiting, seen = deque([root]), set()
    while waiting:
        folder = waiting.popleft()
        if (real := folder.resolve()) in seen:
            continue
        seen.add(real)
        try:
            for path in sorted(folder.iterdir()):
                if path.is_dir():
                    (waiting.append if path.is_symlink() else waiting.appendleft)(path)
                elif path.suffix.lower() == ".safetensors":
                    files.append(path)
                elif not (path.suffix or path.exists()):
                    unread[path] = f"It is a link to {path.readlink().name}, which is not there."
        except OSError as error:
            unread[folder] = f"Cannot search it: {error.strerror}."
    names = sorted(path.relative_to(root).as_posix() for path in files)
    return names, {path.relative_to(root).as_posix(): why for path, why in unread.items()}
