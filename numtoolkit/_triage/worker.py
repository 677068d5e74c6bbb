"""The program that investigates cases: a job on each line of its input, a reply on its output."""

import json
import os
import signal
import sys
from contextlib import suppress
from typing import Any

from numtoolkit._case.op_imports import import_ops, open_case
from numtoolkit._diagnosis.investigate import investigate_case
from numtoolkit._errors import InputError
from numtoolkit._report.contents import Contents
from numtoolkit._report.saving import save_report

_LONGEST_SCRIPT = 5000  # in the index, which may list thousands


def _examine(path: str, name: str, report: str, seconds: float | None) -> dict[str, Any]:
    case = open_case(path)
    if case.actual is None:  # our own kernel would be judged in its place, and pass
        raise InputError("The case has no output to judge. Save it with `actual`.")
    found = investigate_case(case, None, seconds)
    save_report(contents := Contents(found.comparison, found, file_name=name), report)
    script = (contents.reproducer and contents.reproducer.script) or ""
    digest: dict[str, Any] = {"title": contents.title, "sections": contents.sections}
    digest["script"] = script * (len(script) <= _LONGEST_SCRIPT)
    facts = {key: getattr(found, key) for key in ("verdict", "cause", "causes", "detail", "fix")}
    about = {"test": case.origin.get("test"), "case": repr(case), "op": case.op}
    return about | facts | {"max_ulp": found.comparison.max_ulp, "digest": digest}


def _reply(job: dict[str, Any], imported: set[str]) -> dict[str, Any]:
    try:
        for module in job["imports"]:
            if module not in imported:
                import_ops(module)
                imported.add(module)
        return _examine(job["path"], job["name"], job["report"], job["seconds"])
    except InputError as error:
        return {"error": str(error).removeprefix(f"{job['path']}: ")}
    except Exception as error:
        return {"error": f"The investigation failed with {type(error).__name__}: {error}"}


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C is the parent's to report
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # removes a half-written report
    imported: set[str] = set()
    with suppress(BrokenPipeError), os.fdopen(os.dup(1), "w") as replies:  # if the parent died
        os.dup2(2, 1)  # whatever a user's op prints stays out of the replies
        for line in sys.stdin:
            print(json.dumps(_reply(json.loads(line), imported)), file=replies, flush=True)


if __name__ == "__main__":
    main()
