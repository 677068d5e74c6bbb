"""The one exception for refused input, and help in wording it."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """An input was refused. The message names the value, the cause and the remedy."""

    __module__ = "numtoolkit"


def unknown(kind: str, name: object, choices: Iterable[str]) -> InputError:
    """The error for a name that is not among `choices`, suggesting the nearest."""
    known = list(choices)
    nearest = difflib.get_close_matches(str(name).lower(), known, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    listing = f"Choose from: {', '.join(known)}." if known else "None is taken here; leave it out."
    return InputError(f"Unknown {kind} {name!r}.{hint} {listing}")
