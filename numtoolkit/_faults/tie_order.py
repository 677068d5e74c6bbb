"""The kernel picks another of the equal extremes."""

from collections.abc import Iterator

from numtoolkit._engine.binding import accepting_any_tie
from numtoolkit._graph.rows import finds_a_position
from numtoolkit._hypotheses.hypothesis import Fault, Hypothesis, instead
from numtoolkit._hypotheses.sample import Sample


def _propose(sample: Sample) -> Iterator[Hypothesis]:
    index, rows = sample.root, sample.rows
    if rows is None or index.kind != "reduce" or not finds_a_position(index):
        return
    wanted, other = ("first", "last") if index.op == "min" else ("last", "first")
    among = f"of the equal extremes, where the case says the {wanted}"
    opposite = rows.first(index.args[0].args[0], "max" if other == "last" else "min")
    yield instead(index, opposite, f"the index is that of the {other} {among}", 1)
    yield instead(
        index,
        accepting_any_tie(sample.problem).root,
        f"the index is that of another {among}",
        0,
        fingerprint="Every index returned points at a value that equals the extreme.",
    )


FAULT = Fault(
    "tie_order",
    "convention",
    "Break ties by index when partial results are combined; or, if any will do, pass ties='any'.",
    _propose,
    fix_in_a_function="Break ties by index when partial results are combined; or, if any will do,"
    " judge only the values.",
    leaves_blanks=True,
)
