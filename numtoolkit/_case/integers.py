"""The size of a program's integers. They are carried in float64, which is exact below 2**53."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext

import numpy as np

from numtoolkit._engine.device import own_jax_settings
from numtoolkit._engine.programs.problem import ProgramProblem
from numtoolkit._engine.programs.tiling import Evaluator, tensor_of
from numtoolkit._engine.tensors import is_resident
from numtoolkit._errors import InputError
from numtoolkit._floats.arrays import Array
from numtoolkit._floats.formats import Format
from numtoolkit._program import build
from numtoolkit._program.stages import Stage, apply, walk
from numtoolkit._program.structure import passed_on, whole_numbers

_INEXACT = 2**53
_ON_BITS = ("and", "or", "xor", "shift_left", "shift_right", "mod", "floor_div")
_TRUTHS = ("less", "less_equal", "equal", "same", "not", "sign")
_FEW = 1 << 16  # elements, which are quicker to download than to compile a reduction for


def refuse_long_integers(problem: ProgramProblem) -> None:
    """Raise `InputError` if an integer that the program reads or computes may not be exact."""
    for leaf in problem.program.stages:
        is_long = _is_integer_tensor(leaf) and leaf.format and leaf.format.largest > _INEXACT
        if is_long and _largest(tensor_of(leaf, problem.inputs)) >= _INEXACT:
            raise _too_long(f"`{leaf.name}`" if leaf.name else "A tensor that the function uses")
    suspects = _kept_exact(problem)
    for inputs in (None, problem.inputs):  # the types alone clear most programs
        sizes = sizes_of(suspects, inputs)
        suspects = [stage for stage in suspects if sizes[stage] >= _INEXACT]
    if suspects:
        peaks = [build.reshape(build.reduce("max", apply("abs", s)), (1,)) for s in suspects]
        with np.errstate(all="ignore"):
            found = Evaluator(problem.inputs)(build.concatenate(peaks, 0)).value
        for stage, peak in zip(suspects, found, strict=True):
            if _INEXACT <= peak < math.inf:
                raise _too_long(f"An integer ({stage.origin})" if stage.origin else "An integer")


def _too_long(what: str) -> InputError:
    return InputError(
        f"{what} reaches 2**53 in size, and a function's integers are exact only below that. "
        "Test on smaller values, or hold the output to the function's own with nt.compare."
    )


def _kept_exact(problem: ProgramProblem) -> list[Stage]:
    """Return the stages that compute an integer on the way to an integer output or a bit step.

    A float that happens to be whole is not among them, nor a sentinel that is only passed on.
    """
    program = problem.program
    ends = [s for n, s in program.outputs.items() if (f := program.formats.get(n)) and f.is_integer]
    for stage in program.stages:
        if stage.is_map(*_ON_BITS) or (stage.kind == "convert" and _is_integer(stage.format)):
            ends += stage.args
    if not ends:
        return []
    whole, floats = whole_numbers(program.stages), set[Stage]()
    for stage in program.stages:
        is_float = stage.kind == "declare" or (stage.kind == "number" and abs(stage.value) > 2**64)
        if stage not in whole or is_float or (floats & set(stage.args) and not _is_small(stage)):
            floats.add(stage)
    computed = [s for s in walk(ends, floats.__contains__) if s.args and not passed_on(s)]
    return [s for s in dict.fromkeys((*computed, *ends)) if s.size and s not in floats]


def sizes_of(roots: Sequence[Stage], inputs: Mapping[str, Array] | None) -> dict[Stage, float]:
    """Return a bound on each integer stage's magnitude, from its tensors' values or their types."""
    sizes: dict[Stage, float] = {}
    for stage in walk(roots, _is_small):
        if _is_integer_tensor(stage) and inputs is not None:
            sizes[stage] = _largest(tensor_of(stage, inputs))
        else:
            sizes[stage] = min(_bounds(stage, [sizes.get(arg, math.inf) for arg in stage.args]))
    return sizes


def _bounds(stage: Stage, args: list[float]) -> Iterator[float]:
    yield math.inf
    if stage.format is not None and stage.format.is_integer:
        yield float(max(stage.format.largest, -stage.format.lowest))
    if stage.kind in ("number", "positions"):
        yield abs(stage.value) + stage.size - 1
    elif _is_small(stage):
        yield stage.args[0].shape[stage.axis] if stage.kind == "rank" else 1
    elif sources := passed_on(stage):
        yield max(size for arg, size in zip(stage.args, args, strict=True) if arg in sources)
    elif stage.kind == "convert":  # of a float, it is as exact as that float was
        yield args[0] if args[0] < math.inf else 2.0**31
    elif stage.is_map("shift_right", "floor_div", "mod"):
        yield args[stage.step == "mod"]
    elif stage.is_map("add", "sub", "and", "or", "xor"):
        yield sum(args)
    elif stage.is_map("mul", "square") or stage.kind == "contract":
        yield args[0] * args[-1] * math.prod(stage.args[0].shape[axis] for axis in stage.axes)
    elif stage.is_map("shift_left") and args[1] < 64:
        yield args[0] * 2.0 ** args[1]
    elif stage.step == "sum":
        yield args[0] * math.prod(stage.args[0].shape[axis] for axis in stage.axes)


def _is_small(stage: Stage) -> bool:
    return stage.kind == "rank" or stage.is_map(*_TRUTHS)


def _is_integer(fmt: Format | None) -> bool:
    return fmt is not None and fmt.is_integer


def _is_integer_tensor(stage: Stage) -> bool:
    return stage.kind in ("input", "table") and _is_integer(stage.format)


def _largest(tensor: Array) -> float:
    tensor = np.asarray(tensor) if tensor.size <= _FEW else tensor
    with own_jax_settings() if is_resident(tensor) else nullcontext():
        return float(max(int(tensor.max()), -int(tensor.min()))) if tensor.size else 0.0
