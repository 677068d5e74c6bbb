"""Shrink a failing case to the smallest input found that fails for the same cause.

Without --kernel or --command, the failing row is cut from the dump and shrunk against a model.
Exit status: 0 when SMALL was written, 2 for bad input, which includes a case that does not fail.
"""

import argparse
import shlex
from pathlib import Path

from numtoolkit._api.bisecting import bisect
from numtoolkit._case.live import Kernel, require_kernel
from numtoolkit._case.op_imports import import_named
from numtoolkit._cli import options, printing
from numtoolkit._errors import InputError
from numtoolkit._files.atomic import replacing
from numtoolkit._report.saving import refuse_report_name
from numtoolkit._results.bisection import Bisection

_LANGUAGES = {".py": "python"} | dict.fromkeys((".h", ".hpp", ".cc", ".cpp", ".cu", ".hip"), "cpp")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_case_arguments(parser)
    parser.add_argument("--out", metavar="SMALL", required=True, help="where to save the case")
    parser.add_argument(
        "--reproducer",
        metavar="FILE",
        action="append",
        default=[],
        help="also write a pytest file (.py) or C++ initialisers (.h, .cpp); may be repeated",
    )
    parser.add_argument("--calls", type=int, default=1000, help="limit the kernel's runs (1000)")
    parser.add_argument("--seconds", type=float, default=300.0, help="limit the search (300)")
    parser.add_argument("--timeout", type=float, default=60.0, help="limit one --command run (60)")
    kernel = parser.add_mutually_exclusive_group()
    kernel.add_argument("--kernel", metavar="MODULE:FUNCTION", help="a module's name or .py file")
    kernel.add_argument(
        "--command",
        dest="program",
        metavar="ARGUMENT",
        nargs="+",
        help="a program on raw files, as one quoted line: './sum -n {length} {x} {output}'",
    )


def run(args: argparse.Namespace) -> int:
    options.separate_case(args)
    _check_paths(args)
    kernel = _kernel(args)  # first, since its module may define the case's op
    small = bisect(options.case_from(args), kernel, calls=args.calls, seconds=args.seconds)
    try:
        printing.say(f"{small}\n")
    finally:
        small.case.save(args.out)
    printing.say(f"Case: {args.out}")
    for path in args.reproducer:
        _write_reproducer(small, path)
    return 0


def _check_paths(args: argparse.Namespace) -> None:
    """Before a search whose result would otherwise be lost."""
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


def _kernel(args: argparse.Namespace) -> Kernel | None:
    if args.program is not None:
        from numtoolkit.kernels import from_program

        try:
            words = shlex.split(args.program[0]) if len(args.program) == 1 else args.program
        except ValueError as error:
            raise InputError(f"Cannot split --command {args.program[0]!r}: {error}.") from None
        return from_program(words, timeout=args.timeout)
    return None if args.kernel is None else require_kernel(import_named("--kernel", args.kernel))


def _write_reproducer(small: Bisection, path: str) -> None:
    source = small.reproducer(language=_LANGUAGES[Path(path).suffix.lower()])
    with replacing(path) as file:
        file.write(source.encode())
    printing.say(f"Reproducer: {path}")
