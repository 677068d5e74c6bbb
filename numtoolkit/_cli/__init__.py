"""The command line: how it starts, and how it ends."""

import argparse
import io
import signal
import sys
import threading
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from numtoolkit._cli.commands import add_commands
from numtoolkit._errors import InputError

_BAD_INPUT, _OUR_FAULT, _INTERRUPTED, _TERMINATED = 2, 3, 130, 143


class _Terminated(BaseException):
    """Not a KeyboardInterrupt, after which a search would go on to save what it has."""


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="numtoolkit",
        description="Find out why a kernel's numerical test failed: rounding or a fault.",
        epilog="Exit status: 0 for rounding, 1 for any other verdict, 2 for bad input.",
        allow_abbrev=False,
    )
    add_commands(parser.add_subparsers(dest="command", required=True, metavar="COMMAND"))
    args = parser.parse_args(argv)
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
    """Raise on SIGTERM, so that workers are stopped and half-written files removed."""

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
