"""The kernel picks another of the equal extremes."""

from numtoolkit._engine.binding import accepting_any_tie
from numtoolkit._graph.rows import finds_a_position
from numtoolkit._hypotheses import Hypothesis, Proposals, Sample, fault


@fault(
    "convention",
    "Break ties by index when partial results are combined; or, if any will do, pass ties='any'.",
    fix_in_a_function="Break ties by index when partial results are combined; or, if any will do,"
    " judge only the values.",
    leaves_blanks=True,
)
def tie_order(sample: Sample) -> Proposals:
    index, rows = sample.root, sample.rows
    if rows is None or index.kind != "reduce" or not finds_a_position(index):
        return
    wanted, other = ("first", "last") if index.op == "min" else ("last", "first")
    among = f"of the equal extremes, where the case says the {wanted}"
    opposite = rows.first(index.args[0].args[0], "max" if other == "last" else "min")
    yield Hypothesis(f"the index is that of the {other} {among}", {index: opposite}, 1)
    any_tie = accepting_any_tie(sample.problem).root
    seen = "Every index returned points at a value that equals the extreme."
    yield Hypothesis(f"the index is that of another {among}", {index: any_tie}, 0, fingerprint=seen)
