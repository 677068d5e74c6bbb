"""Choose where the main pass runs."""

from numtoolkit._engine.host import summarise_on_host
from numtoolkit._engine.problem import Problem
from numtoolkit._engine.summary import Summary


def summarise_problem(problem: Problem) -> Summary:
    """Reference, budget and statistics, in one pass."""
    return summarise_on_host(problem)
