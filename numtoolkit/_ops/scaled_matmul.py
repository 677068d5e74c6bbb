"""The product of quantised matrices, with a scale for each tensor, row, group or block."""

from numtoolkit._errors import InputError
from numtoolkit._graph import build, composites
from numtoolkit._graph.nodes import Node
from numtoolkit._ops.definition import built_in_program, step_named


@built_in_program
def scaled_matmul(
    a: Node,
    b: Node,
    a_scale: Node | None = None,
    b_scale: Node | None = None,
    b_zero: Node | None = None,
) -> Node:
    _check_shapes(a, b)
    if a_scale is not None:
        with step_named("a * a_scale"):
            a = a * _covering(a_scale, a.shape, "a")
    if b_zero is not None:
        with step_named("b - b_zero"):
            b = b - _covering(b_zero, b.shape, "b")
    if b_scale is not None:
        with step_named("b * b_scale"):
            b = b * _covering(b_scale, b.shape, "b")
    with step_named("a @ b"):
        return composites.matmul(a, b)


def _check_shapes(a: Node, b: Node) -> None:
    shapes = f"`a` has shape {a.shape} and `b` has shape {b.shape}"
    if (a.ndim, b.ndim) != (2, 2):
        raise InputError(f"{shapes}, but they must be (M, K) and (K, N). Reshape them.")
    if (depth := a.shape[1]) != b.shape[0]:
        advice = f"For this `a`, `b` must have {depth} rows."
        if depth == b.shape[1]:
            advice += " Transpose `b`, and its scales and zero points."
        elif min(depth, b.shape[0]) and max(depth, b.shape[0]) / min(depth, b.shape[0]) in (2, 8):
            advice += " If one is packed, unpack it with nt.quantised."
        raise InputError(f"{shapes}, but they must be (M, K) and (K, N). {advice}")


def _covering(blocks: Node, shape: tuple[int, ...], operand: str) -> Node:
    """A scale or zero point, with each entry repeated over its block."""
    counts = _block_counts(blocks, shape, operand)
    blocks = build.reshape(blocks, counts)
    for axis, (count, length) in enumerate(zip(counts, shape, strict=True)):
        if count not in (1, length):
            blocks = composites.repeated(blocks, axis, length // count)
    return blocks


def _block_counts(blocks: Node, shape: tuple[int, ...], operand: str) -> tuple[int, ...]:
    rows, columns = shape
    each = (rows, 1) if operand == "a" else (1, columns)
    if blocks.size == 1:
        return 1, 1
    # A vector along a square `a` could be one for each row, or broadcast as NumPy would.
    if blocks.shape == (max(each),) and (operand == "b" or rows != columns):
        return each
    if _divides(blocks.shape, shape):
        return blocks.shape
    grouped = (rows, f"{columns} / group") if operand == "a" else (f"{rows} / group", columns)
    hint = " Does it need transposing?" if _divides(blocks.shape[::-1], shape) else ""
    raise InputError(
        f"`{blocks.name}` has shape {blocks.shape}, which does not cover `{operand}` of shape "
        f"{shape} in equal blocks.{hint} It needs two axes that divide those: (1, 1) for the whole "
        f"tensor, {each} for each {'row' if operand == 'a' else 'column'}, or "
        f"({grouped[0]}, {grouped[1]}) for groups. Cut off any padding, and undo any swizzle."
    )


def _divides(counts: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    pairs = zip(counts, shape, strict=False)
    return len(counts) == 2 and all(n == length or (n and not length % n) for n, length in pairs)
