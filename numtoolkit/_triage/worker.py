"""The program that investigates cases: a job on each line of its input, a reply on its output."""

import json
import os
import signal
import sys
from typing import Any

from numtoolkit._case.op_imports import import_ops, open_case
from numtoolkit._diagnosis.investigate import investigate_case
from numtoolkit._errors import InputError


def _examine(path: str, report: str, seconds: float | None) -> dict[str, Any]:
    case = open_case(path)
    if case.actual is None:  # our own kernel would be judged in its place, and pass
        raise InputError("The case has no output to judge. Save it with `actual`.")
    found = investigate_case(case, None, seconds)
    found.save(report)
    facts = {name: getattr(found, name) for name in ("verdict", "cause", "detail", "fix")}
    about = {"test": case.origin.get("test"), "case": repr(case), "op": case.op}
    return about | facts | {"max_ulp": found.comparison.max_ulp}


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C is the parent's to report
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever a user's op prints stays out of the replies
    imported = set()
    for line in sys.stdin:
        job = json.loads(line)
        try:
            for module in job["imports"]:
                if module not in imported:
                    import_ops(module)
                    imported.add(module)
            reply = _examine(job["path"], job["report"], job["seconds"])
        except InputError as error:
            reply = {"error": str(error).removeprefix(f"{job['path']}: ")}
        except Exception as error:
            reply = {"error": f"The investigation failed with {type(error).__name__}: {error}"}
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main()
