"""The kernel changes the destination buffer outside its view."""

import numpy as np

from numtoolkit._hypotheses.hypothesis import Fault


def describe(addresses: np.ndarray, written: np.ndarray) -> str:
    """`addresses` changed outside the view, and `written` marks the view; both index the buffer."""
    count, first, last = len(addresses), int(addresses[0]), int(addresses[-1])
    view = np.flatnonzero(written)
    if not len(view) or first > view[-1]:
        where = "after the view's end"
    elif last < view[0]:
        where = "before the view's start"
    else:
        where = "in the view's gaps" if view[0] < first and last < view[-1] else "around the view"
    which = f"buffer element {first:,}" if count == 1 else f"{count:,} buffer elements"
    span = f", from {first:,} to {last:,}," if count > 1 else ""
    return f"{which}{span} changed, {where}"


# The two buffers show this fault directly, so there is nothing to propose.
FAULT = Fault(
    "stray_write",
    "wrong",
    "Mask the stores to the view's shape, and use the destination's own strides and offset.",
)
