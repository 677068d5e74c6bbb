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
from collections.abc import Collection, Generator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing, suppress
from dataclasses import dataclass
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


def locally(jobs: Mapping[str, Message], workers: int) -> Generator[tuple[str, Message]]:
    """Yield each job's name and reply, as it finishes."""
    run, threads = uuid.uuid4().hex, ThreadPoolExecutor(workers)
    try:
        names = {threads.submit(_perform, run, job): name for name, job in jobs.items()}
        for future in as_completed(names):
            yield names[future], future.result()
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
        _stop_all(run)
        threads.shutdown()
        _stop_all(run)  # any that a thread was just starting, or giving back


def on_cluster(jobs: Mapping[str, Message], scheduler: str) -> Generator[tuple[str, Message]]:
    """Yield the same. Dask gives the jobs of a worker that dies to another."""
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
    run = uuid.uuid4().hex
    with client:
        names = {client.submit(_perform, run, job): name for name, job in jobs.items()}
        try:
            for future in distributed.as_completed(names, loop=client.loop):
                try:
                    reply = future.result()
                except Exception as error:
                    reply = {"error": f"Dask could not run it: {type(error).__name__}: {error}"}
                yield names[future], reply
        finally:
            client.cancel(list(names))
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

    records = {}
    for name in names:
        try:
            records[name] = _Record(name, target, f"{_digest(root / name)} {stamp}")
        except OSError as error:
            reasons[name] = f"Cannot read it: {error.strerror}."
    done = {name: reply for name, record in records.items() if (reply := record.load())}
    jobs = {
        name: {"name": name, "path": str(root / name), "report": str(record.report), **settings}
        for name, record in records.items()
        if name not in done
    }
    finishing = locally(jobs, workers) if scheduler is None else on_cluster(jobs, scheduler)
    with closing(finishing), progress_bar(True, len(jobs), "case") as progress:
        for name, reply in finishing:
            if "error" in reply:
                reasons[name] = reply["error"]
            else:
                done[name] = reply
                records[name].save(reply)
            progress.update()

    reasons = {name: why.replace(f"{root}{os.sep}", "") for name, why in sorted(reasons.items())}
    shown = without_folders if values else without_numbers
    functions = {name: reply["digest"]["function"] for name, reply in done.items()}
    result = Triage(
        grouped([records[name].entry(reply) for name, reply in done.items()], functions),
        tuple(Skipped(name, shown(why)) for name, why in reasons.items()),
        len(records) - len(jobs),
        target / "index.html",
        {name: reply["digest"] for name, reply in done.items()},
    )
    _write(target / "index.json", json.dumps(result.to_dict() | {"index": "index.html"}, indent=2))
    _write(result.index, render("triage.html", triage=result, folder=root.name))
    _forget_all_but({records[name].report for name in done}, target)
    return result


@dataclass(frozen=True)
class _Record:
    """What the output folder keeps of one case: its report, and beside it the finding."""

    name: str
    target: Path
    key: str  # stands for the case's bytes and the settings

    @property
    def report(self) -> Path:
        readable = re.sub(r"[^A-Za-z0-9_]+", "-", Path(self.name).stem)[:100]
        unique = hashlib.sha256(os.fsencode(self.name)).hexdigest()[:8]
        return self.target / "reports" / f"{readable}-{unique}.html"

    def entry(self, reply: dict[str, Any]) -> TriagedCase:
        facts: dict[str, Any] = reply | {"causes": tuple(reply["causes"])}
        del facts["digest"]
        return TriagedCase(file=self.name, report=f"reports/{self.report.name}", **facts)

    def load(self) -> dict[str, Any] | None:
        """Return an earlier run's reply, if it is whole and has the same key."""
        try:
            reply = json.loads(self.report.with_suffix(".json").read_bytes())[self.key]
            self.entry(reply)
        except (OSError, ValueError, KeyError, TypeError):
            return None
        return dict(reply) if self.report.exists() else None

    def save(self, reply: dict[str, Any]) -> None:
        _write(self.report.with_suffix(".json"), json.dumps({self.key: reply}))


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
