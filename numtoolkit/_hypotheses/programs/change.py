"""A guess at what a kernel does, as a change to some stages of a program."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, TypeAlias

from numtoolkit._program.stages import Origin, Stage, broadcast, rewrite, written_at

if TYPE_CHECKING:
    from numtoolkit._hypotheses.programs.sampled_output import SampledOutput

# Gets the stage, with its operands already changed. Further arguments have defaults.
Edit: TypeAlias = Callable[..., Stage]


@dataclass(frozen=True, eq=False)
class Change:
    detail: str  # what the kernel does, as a clause
    edits: Mapping[Stage, Edit]
    rarity: float  # in nats: of two that fit alike, the commoner fault comes first
    origin: Origin | None = None
    fix: str = ""  # if the fault's usual fix is not the best advice
    reads_unknown_memory: bool = False  # its NaNs stand for values that no dump holds
    # For a change that only widens the budget: the least share of it that its errors would use.
    least_use: float | None = None
    # For a change that is no model of the kernel: what was seen instead.
    fingerprint: str = ""

    def applied_to(self, root: Stage) -> Stage:
        def change(old: Stage, new: Stage) -> Stage:
            if old not in self.edits:
                return new
            with written_at(old.origin):
                return broadcast(self.edits[old](new), old.shape)

        return rewrite([root], change)[0]


@dataclass(frozen=True, eq=False)
class Fit:
    """Changes that differ in one number, which the search fits to the output."""

    make: Callable[[float], Change]
    start: float  # at which nothing changes
    usual: Mapping[float, str]  # mistakes that are often made, with their names
    rarity: float


def at(sites: Iterable[Stage], edit: Edit, detail: str, rarity: float, **rest: object) -> Change:
    """The same edit at each of some stages."""
    edits = dict.fromkeys(sites, edit)
    return Change(detail, edits, rarity, next(iter(edits)).origin, **rest)  # type: ignore[arg-type]


def with_operand(stage: Stage, place: int, operand: Stage) -> Stage:
    given = broadcast(operand, stage.args[place].shape)
    return stage.but(args=(*stage.args[:place], given, *stage.args[place + 1 :]))


@dataclass(frozen=True)
class ProgramFault:
    cause: str
    verdict: Literal["imprecise", "convention", "wrong"]
    fix: str
    # The ways in which this fault could have made the output. They are only suggestions:
    # the search tests each, so a bad one cannot become a finding.
    propose: Callable[["SampledOutput"], Iterable[Change | Fit]]
    leaves_blanks: bool = False  # whether zeros or NaN are its usual symptom
