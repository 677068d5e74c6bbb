"""Layer and root-mean-square normalisation."""

from numtoolkit._ops.definition import built_in
from numtoolkit._ops.tracing import Steps, Term


def _affine(normalised: Term, weight: Term | None, bias: Term | None = None) -> Term:
    weighted = normalised if weight is None else normalised * weight
    return weighted if bias is None else weighted + bias


@built_in(along_axis=("weight", "bias"))
def layer_norm(
    m: Steps, x: Term, weight: Term | None = None, bias: Term | None = None, *, eps: float = 1e-5
) -> Term:
    centred = x - m.mean(x)
    return _affine(centred * m.rsqrt(m.mean(centred**2) + eps), weight, bias)


@layer_norm.form("dividing by the standard deviation")
def _(m: Steps, x: Term, weight: Term | None, bias: Term | None, eps: float) -> Term:
    centred = x - m.mean(x)
    return _affine(centred / m.sqrt(m.mean(centred**2) + eps), weight, bias)


@layer_norm.form(
    "the variance is the mean of squares minus the square of the mean, which cancels",
    fix="Subtract the mean before squaring, in two passes or by Welford's update.",
)
def _(m: Steps, x: Term, weight: Term | None, bias: Term | None, eps: float) -> Term:
    variance = m.mean(x**2) - m.mean(x) ** 2
    return _affine((x - m.mean(x)) * m.rsqrt(variance + eps), weight, bias)


@built_in(along_axis="weight")
def rms_norm(m: Steps, x: Term, weight: Term | None = None, *, eps: float = 1e-5) -> Term:
    return _affine(x * m.rsqrt(m.mean(x**2) + eps), weight)


@rms_norm.form("dividing by the root mean square")
def _(m: Steps, x: Term, weight: Term | None, eps: float) -> Term:
    return _affine(x / m.sqrt(m.mean(x**2) + eps), weight)
