"""The command line. A command is a function whose docstring is its help, and returns the status."""

import argparse
import io
import json
import os
import shlex
import signal
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numtoolkit as nt
from numtoolkit._cli import options
from numtoolkit._errors import InputError
from numtoolkit._files.buffers import replacing
from numtoolkit._measure.compare import compare_tensors

_BAD_INPUT, _OUR_FAULT, _INTERRUPTED, _TERMINATED = 2, 3, 130, 143
_LANGUAGES = {".py": "python"} | dict.fromkeys((".h", ".hpp", ".cc", ".cpp", ".cu", ".hip"), "cpp")


class _Terminated(BaseException):
    """Not a KeyboardInterrupt, after which a search would go on to save what it has."""


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings(), ExitStack() as undo:
            warnings.showwarning = lambda message, *_, **__: _tell(f"warning: {message}")
            if threading.current_thread() is threading.main_thread():  # only that one gets signals
                before = signal.signal(signal.SIGTERM, _terminate)
                undo.callback(signal.signal, signal.SIGTERM, before)
            return int(args.run(args))
    except InputError as error:
        _tell(str(error))
        return _BAD_INPUT
    except KeyboardInterrupt:
        return _INTERRUPTED
    except _Terminated:
        _tell(f"{args.command} was stopped by SIGTERM.")
        return _TERMINATED
    except Exception:  # Python's own status for this is 1, which here is a verdict
        traceback.print_exc()
        return _OUR_FAULT


def _terminate(*_: object) -> None:
    raise _Terminated  # so that workers are stopped, and half-written files removed


def _parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        prog="numtoolkit",
        description="Find out why a kernel's numerical test failed: rounding or a fault.",
        epilog="Exit status: 0 for rounding, 1 for any other verdict, 2 for bad input.",
        allow_abbrev=False,
    )
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for run in (investigate, compare, bisect, triage, locate):
        summary = str(run.__doc__).partition("\n")[0]
        parser = commands.add_parser(
            run.__name__, help=summary, description=run.__doc__, allow_abbrev=False
        )
        parser.set_defaults(run=run)
        parser.epilog = None if run is triage else options.HELP
        for name, traits in options.OF_COMMAND[run.__name__]:
            parser.add_argument(name, **traits)
    return top


def investigate(args: argparse.Namespace) -> int:
    """Say whether a kernel's error is rounding or a fault, and which.

    Exit status: 0 for rounding, 1 for any other verdict, 2 for bad input.
    """
    _check_report(args)
    case = options.case_from(args)
    if case.actual is None:
        _tell("no --actual, so this judges the package's own kernel.")
    _show(found := nt.investigate(case, seconds=args.seconds), args)
    return int(found.verdict != "rounding")


def compare(args: argparse.Namespace) -> int:
    """Measure one tensor against another, in ULPs of the first one's type.

    Exit status: 0 if no error is above --max-ulp, 1 if one is, 2 for bad input.
    """
    if not args.max_ulp >= 0:
        raise InputError(f"--max-ulp {args.max_ulp} must be a number that is not negative.")
    _show(errors := compare_tensors(*map(options.load_tensor, (args.actual, args.reference))), args)
    return int(errors.max_ulp > args.max_ulp)


def bisect(args: argparse.Namespace) -> int:
    """Shrink a failing case to the smallest input found that fails for the same cause.

    Without --kernel or --command, the failing row is cut from the dump and shrunk against a model.
    Exit status: 0 when SMALL was written, 2 for bad input, such as a case that does not fail.
    """
    options.separate_case(args)
    _check_paths(args)
    kernel = _kernel(args)  # first, since its module may define the case's op
    small = nt.bisect(options.case_from(args), kernel, calls=args.calls, seconds=args.seconds)
    try:
        _say(f"{small}\n")
    finally:
        small.case.save(args.out)
    _say(f"Case: {args.out}")
    for path in args.reproducer:
        with replacing(path) as file:
            file.write(small.reproducer(language=_LANGUAGES[Path(path).suffix.lower()]).encode())
        _say(f"Reproducer: {path}")
    return 0


def triage(args: argparse.Namespace) -> int:
    """Investigate every case in a folder, and index them by op and cause.

    Exit status: 0 if every case is rounding, 1 if one is not or was skipped, 2 for bad input.
    """
    names = ("output", "workers", "scheduler", "imports", "seconds", "values")
    _show(result := nt.triage(args.folder, **{name: getattr(args, name) for name in names}), args)
    return int(set(result._counts) != {"rounding"})


def locate(args: argparse.Namespace) -> int:
    """Find the nodes at fault in an ONNX model, as ONNX Runtime runs it.

    Exit status: 0 if every node was judged and is right, 1 otherwise, 2 for bad input.
    """
    _check_report(args)
    given = args.model, options.inputs_from(args, any_name=True)
    located = nt.locate(*given, providers=args.provider, allow=args.allow, seconds=args.seconds)
    _show(located, args)
    return int(located._verdict != "passed")


def _check_paths(args: argparse.Namespace) -> None:
    """Refuse bad paths before a search whose result would otherwise be lost."""
    from numtoolkit._report.saving import refuse_report_name

    refuse_report_name(args.out)
    for path in args.reproducer:
        if Path(path).suffix.lower() not in _LANGUAGES:
            raise InputError(f"--reproducer {path} must end in one of: {', '.join(_LANGUAGES)}.")
    for path in (args.out, *args.reproducer):
        target = Path(path).expanduser().resolve()
        if target.is_dir() or not target.parent.is_dir():
            raise InputError(f"Cannot write {path}. Give a file's name in a folder that exists.")
        if args.case is not None and target == Path(args.case).expanduser().resolve():
            raise InputError(f"Writing {path} would replace the original case. Give another name.")


def _kernel(args: argparse.Namespace) -> Callable[..., Any] | None:
    from numtoolkit._case.live import require_kernel
    from numtoolkit._case.op_imports import import_named

    if args.program is not None and args.kernel is not None:
        raise InputError("--kernel and --command each name the kernel. Keep one.")
    if args.program is not None:
        try:
            words = shlex.split(args.program[0]) if len(args.program) == 1 else args.program
        except ValueError as error:
            raise InputError(f"Cannot split --command {args.program[0]!r}: {error}.") from None
        return nt.kernels.from_program(words, timeout=args.timeout)
    return None if args.kernel is None else require_kernel(import_named("--kernel", args.kernel))


def _check_report(args: argparse.Namespace) -> None:
    """Refuse a report that cannot be written, before the search."""
    if args.report is not None:
        from numtoolkit._report.saving import report_format

        report_format(args.report, is_model=args.run is locate)
    elif not args.values:
        raise InputError("--no-values is for a report, not for what is printed. Add --report FILE.")


def _show(result: Any, args: argparse.Namespace) -> None:
    """Print the result, and save the report if one is asked for."""
    report = getattr(args, "report", None)
    try:
        _say(json.dumps(result.to_dict(), indent=2) if args.json else result)
    finally:  # a report is still wanted where standard output is full
        if report is not None:
            result.save(report, values=args.values)
    if report is not None and not args.json:
        print(f"Report: {report}", file=sys.stderr)


def _tell(message: str) -> None:
    print(f"numtoolkit: {message}", file=sys.stderr)


def _say(text: object) -> None:
    try:
        print(text, flush=True)
    except OSError as error:
        # Or Python would try again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):  # after `| head`, the status is still wanted
            raise InputError(f"Cannot write to standard output: {error.strerror}.") from None
