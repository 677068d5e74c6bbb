"""Edits that round a stage."""

from numtoolkit._floats.formats import Format
from numtoolkit._hypotheses.programs.change import Edit
from numtoolkit._program.stages import Stage


def rounded_to(fmt: Format, mode: str = "") -> Edit:
    """For a rounding that is replayed. `mode` is to nearest by default."""
    return lambda stage: Stage("convert", (stage,), stage.shape, mode, format=fmt)


def held_in(fmt: Format) -> Edit:
    """For one that cannot be: this widens the budget, and leaves the value."""
    return lambda stage: Stage("declare", (stage,), stage.shape, "held", format=fmt)
