"""Reductions that do arithmetic."""

from numtoolkit._ops.definition import built_in
from numtoolkit._ops.tracing import Steps, Term


@built_in(name="sum", axis=None, scaled=True)
def total(m: Steps, x: Term) -> Term:
    return m.sum(x)


@built_in(axis=None, scaled=True)
def prod(m: Steps, x: Term) -> Term:
    return m.prod(x)


@built_in(axis=None, scaled=True)
def mean(m: Steps, x: Term) -> Term:
    return m.mean(x)


@mean.form("each element is divided by n before the sum")
def _(m: Steps, x: Term) -> Term:
    return m.sum(x / m.count())


@built_in(axis=None, scaled=True)
def norm1(m: Steps, x: Term) -> Term:
    return m.sum(abs(x))


@built_in(axis=None, scaled=True)
def norm2(m: Steps, x: Term) -> Term:
    return m.sqrt(m.sum(x**2))


@built_in(axis=None, scaled=True)
def var(m: Steps, x: Term, *, ddof: int = 0) -> Term:
    return m.sum((x - m.mean(x)) ** 2) / m.maximum(m.count() - ddof, 0)


@var.form(
    "the variance is the mean of squares minus the square of the mean, which cancels",
    fix="Subtract the mean before squaring, in two passes or by Welford's update.",
)
def _(m: Steps, x: Term, *, ddof: int = 0) -> Term:
    biased = m.mean(x**2) - m.mean(x) ** 2
    return biased * m.count() / (m.count() - ddof) if ddof else biased
