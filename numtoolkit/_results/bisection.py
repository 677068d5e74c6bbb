"""What shrinking found, as plain data and as text."""

from dataclasses import dataclass, field
from typing import Literal

from numtoolkit._case.case import Case
from numtoolkit._case.live import Kernel
from numtoolkit._graph.program import INDICES, SINGLE
from numtoolkit._private_paths import without_folders
from numtoolkit._results import Shown
from numtoolkit._results.check import Check
from numtoolkit._wording import counted, labelled_lines, sentence, share, subscript

_SURVIVORS_SHOWN = 8
_STOPS = {
    "calls": "the budget of calls ran out",
    "seconds": "the time ran out",
    "interrupt": "the search was interrupted",
}
_WITHOUT_CODE = (
    "A case file holds the function's program and not its code, so only axes with independent "
    "parts could be cut. To cut the rest, make a case of the function itself: "
    "nt.Case(function, case.inputs, case.actual, **case.params)."
)


@dataclass(frozen=True)
class Cut:
    """The smallest failing input after `calls` calls. Counts are over all the inputs."""

    description: str
    elements: int
    nonzero: int
    calls: int


@dataclass(frozen=True)
class Survivor:
    """An element of the smallest case, and where it was in the original."""

    input: str
    index: tuple[int, ...]
    value: float | int
    original_index: tuple[int, ...]
    original_value: float | int

    def __str__(self) -> str:
        now = f"{self.input}{subscript(self.index)} = {self.value!r}"
        was = "" if repr(self.value) == repr(self.original_value) else f"{self.original_value!r} "
        return f"{now} (was {was}at {subscript(self.original_index) or '[]'})"


@dataclass(frozen=True)
class Neighbour:
    """An input next to the smallest one, which passes."""

    description: str
    case: Case


@dataclass(frozen=True, eq=False, repr=False)
class Bisection(Shown):
    """The smallest failing `case` found, and how it was reached."""

    case: Case  # the smallest found
    original: Case
    cause: str
    # Where `case.actual` came from: the live kernel, a model of it, or rows of the dump.
    method: Literal["kernel", "model", "rows"]
    calls: int
    steps: tuple[Cut, ...]
    survivors: tuple[Survivor, ...]  # up to 64 of each input, leaving out a value that fills it
    nearest_passing: Neighbour | None
    stopped_by: Literal["calls", "seconds", "interrupt"] | None  # None if nothing more helped
    kernel_errors: int  # candidates on which the kernel raised, crashed or gave no usable output
    nondeterministic: bool
    _check: Check = field(kw_only=True)
    _kernel: Kernel | None = field(kw_only=True)
    _first_error: str | None = field(kw_only=True)
    _replay: float = field(kw_only=True)  # the share of the dump that the model reproduces

    def _title(self) -> str:
        before, after = (
            sum(tensor.size for tensor in case.inputs.values())
            for case in (self.original, self.case)
        )
        return f"{self.cause}: from {counted(before, 'input element')} to {after:,}"

    def _sections(self) -> list[tuple[str, str]]:
        """Return (label, sentences) in reading order. A label may repeat."""
        sections = [("Smallest", repr(self.case)), ("Method", self._how())]
        if 0 < len(self.survivors) <= _SURVIVORS_SHOWN:
            sections += [("Values", str(survivor)) for survivor in self.survivors]
        sections += [("Output", self._symptom())]
        if self.nearest_passing:
            sections += [("Boundary", sentence(self.nearest_passing.description))]
        if not self.original._has_code:
            sections += [("Note", _WITHOUT_CODE)]
        if self.stopped_by:
            sections += [("Note", f"A smaller input may exist: {_STOPS[self.stopped_by]}.")]
        if self.nondeterministic:
            differs = "The kernel is nondeterministic: it gave different bits for the same input."
            sections += [("Note", f"{differs} Each candidate was tried several times.")]
        if self.kernel_errors:
            lost = f"The kernel gave no usable output on {counted(self.kernel_errors, 'candidate')}"
            sections += [("Note", f"{lost}. The first time: {self._first_error}")]
        return list(without_folders(sections))

    def _how(self) -> str:
        if self.method == "kernel":
            return f"Shrunk against the kernel, in {counted(self.calls, 'call')}."
        if self.method == "model":
            return (
                f"Shrunk against a model that reproduces {share(self._replay)} of the dump bit for "
                "bit. The output is the model's: run the kernel on this input to confirm it."
            )
        done = "Cut from the dump, with the kernel's own output"
        return f"{done if self.steps else 'The dump was not cut'}. A live kernel can go further."

    def _symptom(self) -> str:
        check = self._check
        output = check._failing
        errors = check._outputs[output].comparison
        if not errors.worst or check.stray_writes:
            return sentence(check._headline())
        worst = errors.worst[0]
        name = f"The gradient of {output}" if self.case._is_backward else f"output[{output}]"
        name = {SINGLE: "output", INDICES: "indices"}.get(output, name)
        element = name + subscript(worst.index)
        return f"{element} is {worst.actual!r}, and should be {worst.reference!r}."

    def reproducer(self, *, language: str = "python") -> str:
        """Return a test for pytest or plain Python, or with "cpp" its values for C++."""
        return Shown._display().reproducer(self, language)

    def __repr__(self) -> str:
        return "\n".join([self._title(), "", *labelled_lines(self._sections())])
