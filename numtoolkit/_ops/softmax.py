"""Softmax, its logarithm, their gradients, and log-sum-exp."""

from numtoolkit._ops.definition import built_in
from numtoolkit._ops.tracing import Steps, Term


@built_in(scaled=True)
def softmax(m: Steps, x: Term) -> Term:
    weights = m.exp(x - m.max(x))
    return weights / m.sum(weights)


@softmax.form(
    "softmax is computed as exp(x - logsumexp(x)), which rounds away the low bits of a large x",
    fix="Subtract the maximum from x, and divide by the sum.",
)
def _(m: Steps, x: Term) -> Term:
    return m.exp(x - (m.max(x) + m.log(m.sum(m.exp(x - m.max(x))))))


@built_in(scaled=True)
def log_softmax(m: Steps, x: Term) -> Term:
    shifted = x - m.max(x)
    return shifted - m.log(m.sum(m.exp(shifted)))


@log_softmax.form(
    "log-softmax is computed as log(softmax(x)), and small probabilities underflow",
    fix="Compute (x - max) - log(sum(exp(x - max))).",
)
def _(m: Steps, x: Term) -> Term:
    weights = m.exp(x - m.max(x))
    return m.log(weights / m.sum(weights))


@log_softmax.form(
    "the maximum is added to the logarithm before both are taken from x, which cancels",
    fix="Subtract the maximum from x first: (x - max) - log(sum(exp(x - max))).",
)
def _(m: Steps, x: Term) -> Term:
    return x - (m.max(x) + m.log(m.sum(m.exp(x - m.max(x)))))


@built_in(scaled=True)
def softmax_grad(m: Steps, dy: Term, y: Term) -> Term:
    return y * (dy - m.sum(dy * y))


@softmax_grad.form("p - y*sum(p), with p = dy*y")
def _(m: Steps, dy: Term, y: Term) -> Term:
    return dy * y - y * m.sum(dy * y)


@built_in(scaled=True)
def log_softmax_grad(m: Steps, dy: Term, y: Term) -> Term:
    return dy - m.exp(y) * m.sum(dy)


@built_in(axis=None, scaled=True)
def logsumexp(m: Steps, x: Term) -> Term:
    shift = m.finite_or_zero(m.max(x))
    return shift + m.log(m.sum(m.exp(x - shift)))
