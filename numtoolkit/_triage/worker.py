"""The program that investigates cases: a job on each line of its input, a reply on its output."""

import hashlib
import json
import os
import signal
import sys
from contextlib import suppress
from functools import cache
from typing import Any

from numtoolkit._case.case import Case
from numtoolkit._case.op_imports import import_ops, open_case
from numtoolkit._errors import InputError
from numtoolkit._private_paths import file_names
from numtoolkit._report.contents import Contents
from numtoolkit._report.saving import save_report
from numtoolkit._search.investigate import investigate_case

_LONGEST_SCRIPT = 5000  # in the index, which may list thousands
_import_once = cache(import_ops)


def _examine(job: dict[str, Any]) -> dict[str, Any]:
    for module in job["imports"]:
        _import_once(module)
    case = open_case(job["path"])
    if case.actual is None:  # our own kernel would be judged in its place, and pass
        raise InputError("The case has no output to judge. Save it with `actual`.")
    found = investigate_case(case, None, job["seconds"])
    contents = Contents(found, job["values"], file_name=job["name"])
    save_report(contents, job["report"])
    script = contents.reproducer[0]
    digest: dict[str, Any] = {"title": contents.title, "sections": contents.sections}
    digest["script"] = script if len(script) <= _LONGEST_SCRIPT else ""
    digest["function"] = _identity(case)
    keys = ("verdict", "cause", "causes", "detail", "fix")
    facts = {key: getattr(contents.finding, key) for key in keys}
    about = {"test": contents.remarks[1].get("test"), "case": contents.subject, "op": case.op}
    return about | facts | {"max_ulp": contents.errors.max_ulp, "digest": digest}


def _identity(case: Case) -> str:
    """Return what tells functions of one name apart: their source, or failing that, their steps."""
    if case._function._is_built_in:
        return ""
    if (listing := case._program.listing) is not None:
        known = [*file_names([listing.file]).values(), *listing.text.split()]
    else:
        known = sorted({f"{s.kind} {s.op}" for s in case._program.nodes if s.args and s.op})
    return hashlib.sha256(ascii(known).encode()).hexdigest()


def _reply(job: dict[str, Any]) -> dict[str, Any]:
    try:
        return _examine(job)
    except InputError as error:
        return {"error": str(error).removeprefix(f"{job['path']}: ")}
    except Exception as error:
        return {"error": f"The investigation failed with {type(error).__name__}: {error}"}


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C is the parent's to report
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # removes a half-written report
    with suppress(BrokenPipeError), os.fdopen(os.dup(1), "w") as replies:  # if the parent died
        os.dup2(2, 1)  # whatever a user's op prints stays out of the replies
        for line in sys.stdin:
            print(json.dumps(_reply(json.loads(line))), file=replies, flush=True)


if __name__ == "__main__":
    main()
