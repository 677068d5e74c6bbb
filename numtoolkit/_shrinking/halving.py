"""Two searches that the passes share."""

from collections.abc import Callable

_PIECES = 16  # if none of this many pieces can go, finer ones are not worth their calls


def remove_runs(count: Callable[[], int], remove: Callable[[slice], bool]) -> None:
    """Offer ever smaller runs of `count()` things for removal.

    Runs are aligned powers of two, so what follows a removed run keeps its lane and its place in
    a tile.
    """
    size = 1 << max(count() - 1, 0).bit_length()
    while size:
        start, before = 0, count()
        while start < count():
            if not remove(slice(start, start + size)):
                start += size
        if count() == before and before >= _PIECES * size:
            return
        size //= 2


def least(upper: int, works: Callable[[int], bool]) -> None:
    """Look for the least number that works, given that `upper` does.

    Kernels fail just past a tile's end and pass again at the next, so halving from the top would
    stall at a late tile. Go up through 1, 2, 3, 5, 9, 17... first, and halve only the last gap.
    """
    lower = 0  # does not work
    for number in (1, *((1 << power) + 1 for power in range(upper.bit_length()))):
        if number >= upper:
            break
        if works(number):
            upper = number
            break
        lower = number
    if upper - 1 <= lower or not works(upper - 1):
        return
    upper -= 1
    while upper - lower > 1:
        middle = (lower + upper) // 2
        lower, upper = (lower, middle) if works(middle) else (middle, upper)
