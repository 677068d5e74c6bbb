"""Save the case behind each test that `assert_accurate` fails, and list them in the summary.

Every pytest run loads this module, so it does nothing until a test has failed.
"""

import hashlib
import re
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import pytest

_FOLDER = "numtoolkit-failures"
_SAVED_SO_FAR = pytest.StashKey[int]()


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("numtoolkit").addoption
    text = f"where to save the cases that fail assert_accurate (default: {_FOLDER} in the rootdir)"
    add("--numtoolkit-dir", metavar="FOLDER", help=text)
    add("--numtoolkit-report", action="store_true", help="save an HTML report beside each case")


@pytest.hookimpl(wrapper=True, tryfirst=True)  # outermost, so that xfail has had its say
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if report.failed and call.excinfo is not None:
        lines = [line for found in _findings(call.excinfo.value) for line in _save(found, item)]
        if lines:  # xdist sends a report's plain attributes from the worker along with it
            vars(report)["numtoolkit_summary"] = lines
    return report


def pytest_terminal_summary(terminalreporter: Any) -> None:
    reports = (report for group in terminalreporter.stats.values() for report in group)
    lines = [line for report in reports for line in getattr(report, "numtoolkit_summary", ())]
    if lines:
        terminalreporter.section("numtoolkit: failing cases")
        for line in lines:
            terminalreporter.line(line)
        terminalreporter.line("Open one with: numtoolkit investigate FILE --report report.html")


def _findings(error: BaseException) -> Iterator[Any]:
    """The findings in an error, in those it was raised from, and in those it groups."""
    pending, seen = [error], set()
    while pending:
        error = pending.pop(0)
        if id(error) not in seen:
            seen.add(id(error))
            if "_numtoolkit_finding" in vars(error):
                yield vars(error)["_numtoolkit_finding"]
            pending += error.exceptions if isinstance(error, BaseExceptionGroup) else []
            pending += [error.__cause__] if error.__cause__ else []


def _save(found: Any, item: pytest.Item) -> Iterator[str]:
    """Write the files, and yield the summary's lines about them."""
    from numtoolkit._environment import describe_environment

    yield f"{item.nodeid}: {', '.join((found.verdict, *found.causes))}"
    folder, stem = item.config.rootpath / _FOLDER, _file_stem(item)
    if given := item.config.getoption("numtoolkit_dir"):
        folder = item.config.invocation_params.dir / Path(given).expanduser()
    case_path, report_path = folder / f"{stem}.safetensors", folder / f"{stem}.html"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        environment = describe_environment(found.case.inputs.values())
        found.case.origin |= {"test": item.nodeid, **environment}
        found.case.save(case_path)
        yield f"    {case_path}"
        report_path.unlink(missing_ok=True)  # an earlier run's would describe another case
        if item.config.getoption("numtoolkit_report"):
            found.save(report_path)
            yield f"    {report_path}"
    except Exception as error:  # an error in a hook would end the whole run
        yield f"    not saved: {error}"


def _file_stem(item: pytest.Item) -> str:
    """Readable, safe on any file system, the same in every run, and no other test's."""
    from numtoolkit._private_paths import without_folders

    count = item.stash[_SAVED_SO_FAR] = item.stash.get(_SAVED_SO_FAR, 0) + 1
    readable = re.sub(r"[^A-Za-z0-9_]+", "-", without_folders(item.name)).strip("-")[:100]
    digest = hashlib.sha256(ascii(item.nodeid).encode()).hexdigest()[:8]
    return f"{readable}-{digest}" + (f"-{count}" if count > 1 else "")
