"""Search over which steps of a formula are held in a narrower type."""

from collections.abc import Callable, Iterable, Iterator

from numtoolkit._engine.problem import Problem
from numtoolkit._floats.formats import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, TF32, Format, format_of
from numtoolkit._graph import rewrites
from numtoolkit._graph.formulas import FormulaNode
from numtoolkit._hypotheses.sampled_problem import SampledProblem
from numtoolkit._wording import listing


def stored_formats(problem: Problem) -> list[Format]:
    """The data's own floating-point types that are narrower than the working precision."""
    inputs = (problem.inputs[node.name] for node in problem.formula.find("input"))
    formats = [*(format_of(source.dtype) for source in inputs), problem.store.format]
    return _narrower(problem, [fmt for fmt in formats if fmt.has_infinity])


def narrow_formats(problem: Problem) -> list[Format]:
    """The types that a kernel might use by mistake, likeliest first."""
    return _narrower(problem, [*stored_formats(problem), FLOAT64, FLOAT32, FLOAT16, BFLOAT16])


def _narrower(problem: Problem, formats: list[Format]) -> list[Format]:
    return [fmt for fmt in dict.fromkeys(formats) if fmt.precision < problem.working.precision]


def roundable(problem: Problem, formula: FormulaNode, fmt: Format) -> list[FormulaNode]:
    """The steps, inputs and parameters whose values could lose bits in `fmt`."""

    def could_lose(node: FormulaNode) -> bool:
        if node.op == "input":
            return not fmt.holds(format_of(problem.inputs[node.name].dtype))
        return node.rounds or bool(node.name)

    return [node for node in formula.nodes if could_lose(node)]


def refine(
    sampled: SampledProblem,
    build: Callable[[frozenset[FormulaNode]], FormulaNode],
    start: Iterable[FormulaNode],
    among: list[FormulaNode],
) -> frozenset[FormulaNode]:
    """Add or drop one narrow step at a time while that helps. A step that changes nothing goes."""

    def rank(narrow: frozenset[FormulaNode]) -> tuple[float, int]:
        return sampled.cost(build(narrow)), len(narrow)

    best = frozenset(start)
    while (better := min([best, *(best ^ {node} for node in among)], key=rank)) != best:
        best = better
    return best


def narrowed(
    problem: Problem, formula: FormulaNode, nodes: Iterable[FormulaNode], fmt: Format
) -> FormulaNode:
    held = rewrites.held(formula, frozenset(nodes), fmt)
    return rewrites.on_tensor_cores(held, lambda name: format_of(problem.inputs[name].dtype))


def chained(problem: Problem, formula: FormulaNode) -> Iterator[tuple[Format, FormulaNode]]:
    """As when the last step, or every step, is a kernel of its own that reads stored results."""
    for fmt in stored_formats(problem):
        among = roundable(problem, formula, fmt)
        for nodes in ([node for node in formula.args if node in among], among):
            yield fmt, rewrites.held(formula, nodes, fmt)


def rounded_words(
    narrow: frozenset[FormulaNode],
    among: list[FormulaNode],
    formula: FormulaNode,
    fmt: Format,
    verb: str = "rounded",
) -> str:
    """Such as "exp(y) is rounded to float16"."""
    how = f"{verb} to {'TF32' if fmt is TF32 else fmt}"
    inner = [node for node in among if node.rounds and not node.reduces and node != formula]
    if len(inner) > 2 and narrow.issuperset(inner):
        return f"every step is {how}"
    names = [str(node) for node in among if node in narrow]
    return f"{listing(names)} {'is' if len(names) == 1 else 'are'} {how}"
