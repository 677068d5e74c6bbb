"""Run jobs in worker processes, here or on a Dask cluster. Each process has one job at a time.

A process pool would lose every pending job with one worker, and would import the user's script
again. Dask blames a death on all the tasks that a worker held, so its tasks use processes too.
"""

import json
import os
import sys
import uuid
from collections import defaultdict
from collections.abc import Generator, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from subprocess import PIPE, Popen
from typing import Any, TypeAlias

from numtoolkit._errors import InputError

Message: TypeAlias = dict[str, Any]

_CONNECT_SECONDS = 10
_IDLE: defaultdict[str, list[Any]] = defaultdict(list)  # processes, by run
_STARTED: defaultdict[str, list[Any]] = defaultdict(list)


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
