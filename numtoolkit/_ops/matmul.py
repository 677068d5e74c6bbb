"""The matrix product, batched as in NumPy."""

from numtoolkit._ops.definition import built_in
from numtoolkit._ops.tracing import Steps, Term


@built_in()
def matmul(m: Steps, a: Term, b: Term) -> Term:
    return a @ b
