"""The command line. Each command is a module with `add_arguments(parser)` and `run(args)`."""

import argparse
import io
import signal
import sys
import threading
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module

from numtoolkit._errors import InputError

_COMMANDS = ("investigate", "compare", "bisect", "triage", "locate")
_BAD_INPUT, _OUR_FAULT, _INTERRUPTED, _TERMINATED = 2, 3, 130, 143


class _Terminated(BaseException):
    """Not a KeyboardInterrupt, after which a search would go on to save what it has."""


def main(argv: Sequence[str] | None = None) -> int:
    words = sys.argv[1:] if argv is None else list(argv)
    # Importing the other commands would take longer than a small comparison does.
    named = [name for name in _COMMANDS if [name] == words[:1]]
    args = _parser(named or _COMMANDS).parse_args(words)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings(), _unwinding_on_sigterm():
            warnings.showwarning = _show_warning
            return int(args.run(args))
    except InputError as error:
        print(f"numtoolkit: {error}", file=sys.stderr)
        return _BAD_INPUT
    except KeyboardInterrupt:
        return _INTERRUPTED
    except _Terminated:
        print(f"numtoolkit: {args.command} was stopped by SIGTERM.", file=sys.stderr)
        return _TERMINATED
    except Exception:  # Python's own status for this is 1, which here is a verdict
        traceback.print_exc()
        return _OUR_FAULT


@contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """So that worker processes are stopped, and half-written files removed."""

    def terminate(*_: object) -> None:
        raise _Terminated

    if threading.current_thread() is not threading.main_thread():  # only that one gets signals
        yield
        return
    before = signal.signal(signal.SIGTERM, terminate)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    print(f"numtoolkit: warning: {message}", file=sys.stderr)


def _parser(names: Sequence[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="numtoolkit",
        description="Find out why a kernel's numerical test failed: rounding or a fault.",
        epilog="Exit status: 0 for rounding, 1 for any other verdict, 2 for bad input.",
        allow_abbrev=False,
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name in names:
        module = import_module(f"{__name__}.{name}")
        summary = str(module.__doc__).partition("\n")[0]
        command = commands.add_parser(
            name, help=summary, description=module.__doc__, allow_abbrev=False
        )
        command.set_defaults(run=module.run)
        module.add_arguments(command)
    return parser
