"""Whether an output's type is one in which a function's result may be stored."""

from collections.abc import Iterator

import numpy as np

from numtoolkit._case.case import Case
from numtoolkit._case.integers import sizes_of
from numtoolkit._engine.passes import reference_of
from numtoolkit._floats.formats import FLOAT64, Format, format_of
from numtoolkit._floats.store import Store


def wrong_types(case: Case) -> dict[str, str]:
    """Return what is wrong with each output's type, by name. Our own ops take any type."""
    if case._function._library == "own":
        return {}
    return {name: why for name in case._outputs if (why := _objection(case, name))}


def _objection(case: Case, output: str) -> str | None:
    """Return what is wrong with an output's type. A coarse one would choose its own tolerance."""
    given, returned = format_of(case._outputs[output].dtype), case._program.formats.get(output)
    if returned is None or given.holds(returned):
        return None
    start = f"{f'output `{output}`' if output else 'the output'} is {given}"
    if not returned.is_integer:
        if given.is_integer:
            return f"{start}, where the function returns {returned}"
        floats = [returned, *_float_inputs(case)]
        if any(map(given.holds, floats)):
            return None
        if all(given.precision < fmt.precision for fmt in floats):
            return f"{start}, narrower than the function's {returned} and than any float input"
    if _fits(case, output, given, returned.is_integer):
        return None
    return f"{start}, which cannot hold the values that the function returns in {returned}"


def _float_inputs(case: Case) -> Iterator[Format]:
    """Yield their types, with those of a module's weights. A scale in E8M0 has no digits."""
    weights = (n.value for n in case._program.nodes if n.kind == "constant" and n.name)
    formats = (format_of(tensor.dtype) for tensor in (*case.inputs.values(), *weights))
    return (fmt for fmt in formats if not fmt.is_integer and fmt.has_zero)


def _fits(case: Case, output: str, fmt: Format, is_integer: bool) -> bool:
    """Return whether the true values lie in the type's range, and are exact there if integers."""
    node, problem = case._program.outputs[output], case._problems[output]
    top = min(fmt.largest, 2**fmt.precision) if is_integer else fmt.largest
    if is_integer and sizes_of([node], problem.inputs)[node] <= min(top, -fmt.lowest):
        return True
    values = reference_of(problem.but(store=Store(FLOAT64)))
    least, most = (end(values, initial=0, where=np.isfinite(values)) for end in (np.min, np.max))
    is_lost = not is_integer and 0 < max(most, -least) < fmt.smallest_normal
    return bool(max(fmt.lowest, -top - 1) <= least and most <= top and not is_lost)
