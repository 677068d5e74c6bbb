"""The `Display` that results are shown with. Each part is imported when it is first asked for."""

import os
from typing import Any

from numtoolkit._errors import unknown
from numtoolkit._results.bisection import Bisection
from numtoolkit._results.located import Located


def card(result: Any) -> str:
    from numtoolkit._report.cards import card_of

    return card_of(result)


def explorer(result: Any) -> Any:
    from numtoolkit._explorer.explorer import Explorer, ModelExplorer

    return ModelExplorer(result) if isinstance(result, Located) else Explorer(result)


def save(result: Any, path: str | os.PathLike[str], values: bool) -> None:
    from numtoolkit._report.saving import Contents, save_model, save_report

    if isinstance(result, Located):
        save_model(result, path, values)
    else:
        save_report(Contents(result, values), path)


def reproducer(result: Bisection, language: str) -> str:
    from numtoolkit._reproducer.scripts import cpp_reproducer, python_reproducer

    if language not in ("python", "cpp"):
        raise unknown("language", language, ("python", "cpp"))
    case = result.case
    return cpp_reproducer(case) if language == "cpp" else python_reproducer(case, result._kernel)
