"""A finished trace, and the other calls that its program holds for."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from numtoolkit._engine.tensors import native
from numtoolkit._floats.arrays import Array
from numtoolkit._floats.formats import format_of
from numtoolkit._graph.program import Program
from numtoolkit._importers.tracing import Tracing
from numtoolkit._ops.geometry import Geometry
from numtoolkit._wording import listing


@dataclass(frozen=True, eq=False)
class Trace:
    program: Program
    call: Tracing
    geometry: Geometry | None = None  # of a formula along the rows of one shape

    def difference(self, call: Tracing) -> str | None:
        """Why the program says nothing of another call, if it does not."""
        ours = self.call
        if call.inputs.keys() != ours.inputs.keys():
            return f"it was traced for the inputs {listing(list(ours.inputs), 12)}"
        for name, tensor in call.inputs.items():
            if (before := _type_of(ours.inputs[name])) != _type_of(tensor):
                return f"it was traced for `{name}` as {before}, not {_type_of(tensor)}"
        for key in call.strides.keys() & ours.strides.keys():
            if call.strides[key] != ours.strides[key]:
                return f"it was traced for `{key[0]}` with the strides {ours.strides[key]}"
        for name in sorted(call.params.keys() ^ ours.params.keys()):
            return f"it was traced {'with' if name in ours.params else 'without'} `{name}`"
        for name, value in call.params.items():
            if not _is_same_setting(value, ours.params[name]):
                return f"it was traced with {name}={ours.params[name]!r}"
        for name in sorted(set(call.gradients or ()) - self.program.outputs.keys()):
            return f"it holds no gradient of `{name}`"
        if self.program.follows_values and not _have_same_bits(call.inputs, ours.inputs):
            return "the steps that it takes depend on the values that it was traced for"
        return None

    def for_call(self, call: Tracing) -> "Trace":
        """The call must have no `difference`."""
        program = self.program
        if call.gradients is not None:
            program = replace(program, outputs={n: program.outputs[n] for n in call.gradients})
        return Trace(program, replace(call, structure=self.call.structure))


def _type_of(tensor: Array) -> str:
    return f"{format_of(tensor.dtype)}{list(tensor.shape)}"


def _is_same_setting(a: Any, b: Any) -> bool:
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(_is_same_setting, a, b))
    return a is b or (isinstance(a, int | float | str) and type(a) is type(b) and a == b)


def _have_same_bits(a: Mapping[str, Array], b: Mapping[str, Array]) -> bool:
    return all(t is b[n] or native(t).tobytes() == native(b[n]).tobytes() for n, t in a.items())
