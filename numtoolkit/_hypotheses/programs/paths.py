"""The chains of elementwise steps that lead to a stage."""

from collections.abc import Iterator, Sequence

from numtoolkit._program.stages import Stage
from numtoolkit._program.structure import number_in, undeclared

Path = tuple[int, ...]  # which operand to take at each step


def operand(stage: Stage, place: int) -> Stage:
    """As the step before gives it, whatever type it is held in."""
    return undeclared(stage.args[place])


def followed(stage: Stage, path: Path) -> list[Stage]:
    """`stage`, and each one on the way."""
    chain = [stage]
    for place in path:
        chain.append(operand(chain[-1], place))
    return chain


def paths_from(stage: Stage, longest: int) -> Iterator[Path]:
    """To each ancestor that is reached through elementwise steps, and is no constant."""
    pending: list[tuple[Stage, Path]] = [(stage, ())]
    while pending:
        one, path = pending.pop(0)
        if path:
            yield path
        if len(path) < longest and one.kind in ("map", "convert"):
            places = range(one.is_map("where"), len(one.args))
            pending += [
                (operand(one, p), (*path, p)) for p in places if number_in(one.args[p]) is None
            ]


def side_operands(chain: Sequence[Stage], path: Path) -> list[Stage]:
    """What joins a chain from the side."""
    pairs = zip(chain, path, strict=False)
    return [arg for stage, place in pairs for p, arg in enumerate(stage.args) if p != place]
