"""Stages never change, but arrays do, and their views with them."""

from collections.abc import Callable
from dataclasses import dataclass

from numtoolkit._program import build, indexing
from numtoolkit._program.stages import Stage, written_at

Show = Callable[[Stage], Stage]


@dataclass(eq=False)
class Slot:
    """What a tensor holds now. A view reads and writes through its `parent`."""

    stage: Stage
    parent: "Slot | None" = None
    show: Callable[[Stage], Stage] | None = None  # the view of the parent's stage
    merge: Callable[[Stage, Stage], Stage] | None = None  # the parent's, with a new view in it
    seen: Stage | None = None  # the parent's stage that `stage` was made from

    def read(self) -> Stage:
        if self.parent and self.show and (current := self.parent.read()) is not self.seen:
            with written_at(self.stage.origin):
                self.stage, self.seen = self.show(current), current
        return self.stage

    def write(self, stage: Stage) -> None:
        self.stage = stage
        if self.parent and self.merge:
            self.parent.write(self.merge(self.parent.read(), stage))
            self.seen = self.parent.read()


def written_through(show: Show, whole: Stage, part: Stage) -> Stage:
    """`whole`, after `part` was written to any view of it."""
    places, flat = show(build.flat_positions(whole.shape)), build.reshape(whole, (whole.size,))
    return build.reshape(indexing.assigned(flat, [places], part), whole.shape)
