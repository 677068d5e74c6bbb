"""Whether an output's type is one in which a function's result may be stored."""

from collections.abc import Iterator

import numpy as np

from numtoolkit._case.case import Case
from numtoolkit._case.integers import sizes_of
from numtoolkit._engine.programs.problem import ProgramProblem
from numtoolkit._floats.formats import Format, format_of
from numtoolkit._importers.function import Function
from numtoolkit._interpreters.variance import Level


def wrong_types(case: Case) -> dict[str, str]:
    """Return what is wrong with each output's type, by name. Our own ops take any type."""
    if not isinstance(op := case._op, Function) or op._library == "own":
        return {}
    return {name: why for name in case._outputs if (why := _objection(case._problem, name))}


def _objection(problem: ProgramProblem, output: str) -> str | None:
    """An output is judged in its own type, so a coarser one would choose its own tolerance."""
    given, returned = problem.format_of(output), problem.program.formats.get(output)
    if returned is None or given.holds(returned):
        return None
    start = f"{f'output `{output}`' if output else 'the output'} is {given}"
    if not returned.is_integer:
        if given.is_integer:
            return f"{start}, where the function returns {returned}"
        floats = [returned, *_float_inputs(problem)]
        if any(map(given.holds, floats)):
            return None
        if all(given.precision < fmt.precision for fmt in floats):
            return f"{start}, narrower than the function's {returned} and than any float input"
    if _fits(problem, output, given, returned.is_integer):
        return None
    return f"{start}, which cannot hold the values that the function returns in {returned}"


def _float_inputs(problem: ProgramProblem) -> Iterator[Format]:
    """Yield their types, with those of a module's weights. A scale in E8M0 has no digits."""
    weights = (s.value for s in problem.program.nodes if s.kind == "constant" and s.name)
    formats = (format_of(tensor.dtype) for tensor in (*problem.inputs.values(), *weights))
    return (fmt for fmt in formats if not fmt.is_integer and fmt.has_zero)


def _fits(problem: ProgramProblem, output: str, fmt: Format, is_whole: bool) -> bool:
    """Return whether the true values lie in the type's range, and are exact there if whole."""
    node = problem.program.outputs[output]
    top = min(fmt.largest, 2**fmt.precision) if is_whole else fmt.largest
    if is_whole and sizes_of([node], problem.inputs)[node] <= min(top, -fmt.lowest):
        return True
    values = np.asarray(problem.spread(node, Level.WORKING).value)
    least, most = (end(values, initial=0, where=np.isfinite(values)) for end in (np.min, np.max))
    is_lost = not is_whole and 0 < max(most, -least) < fmt.smallest_normal
    return bool(max(fmt.lowest, -top - 1) <= least and most <= top and not is_lost)
