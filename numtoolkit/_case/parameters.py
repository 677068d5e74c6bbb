"""Check a case's parameters, and put them in the plain form that a file can hold."""

import math
import numbers
import re
import textwrap
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from numtoolkit._causes import CAUSES
from numtoolkit._errors import InputError, unknown
from numtoolkit._floats.formats import FLOAT64, Format, format_of
from numtoolkit._floats.rounding import ROUNDING_MODES
from numtoolkit._importers.function import Function
from numtoolkit._importers.tracing import GRAD_OUTPUT
from numtoolkit._ops.definition import SCALING, Definition

TOLERANCE_NAMES = (
    *("numpy", "torch", "jax", "jax_unscaled", "tvm", "onnx", "onnxruntime"),
    *("onnxruntime_training", "ck", "miopen", "miopen_driver", "polygraphy", "gtest"),
)
CASE_PARAMETERS = ("allow", "accumulate")  # every other keyword goes to a function
_PLAIN_TYPES = (type(None), bool, int, str)


def plain(value: Any) -> Any:
    """Tuples for sequences, and Python numbers for an array library's."""
    if hasattr(value, "tolist") and not isinstance(value, type):
        value = value.tolist()
    return tuple(map(plain, value)) if isinstance(value, list | tuple | range) else value


class Text(str):
    """What a case file keeps of a parameter that JSON cannot hold. It is only shown."""

    __slots__ = ()
    __repr__ = str.__str__


def is_plain(value: Any) -> bool:
    """Whether JSON holds its `plain` form."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, list | tuple):
        return all(map(is_plain, value))
    return math.isfinite(value) if type(value) is float else type(value) in _PLAIN_TYPES


def as_text(value: Any) -> Text:
    if getattr(value, "ndim", 0) and not isinstance(value, type):
        return Text(f"{str(value.dtype).rpartition('.')[2]}{list(value.shape)}")
    # An object's address would differ from run to run.
    return Text(textwrap.shorten(re.sub(r" at 0x\w+", "", repr(value)), 200, placeholder=" ..."))


def _defaults(definition: Definition, has_indices: bool) -> dict[str, Any]:
    formula = definition.trace(list(definition.inputs), {})
    defaults = {"allow": None, **definition.parameters, "to": None, "accumulate": None}
    if formula.uses_axis or definition.is_stored:  # whose other formulas may have used it
        defaults["axis"] = definition.axis
    if definition.scaled:
        defaults |= SCALING
    if has_indices:
        defaults["ties"] = "first"
    correctly_rounded = formula.root.height == 1 and formula.root.op in ("sqrt", "div")
    if not (definition.returns_indices or correctly_rounded):
        defaults |= {"rounding": "nearest_even", "clamp": False}
    return defaults


def parameters_for(
    function: Function, inputs: Collection[str], given: dict[str, Any], has_indices: bool
) -> dict[str, Any]:
    """Return a case's parameters, checked. A formula's inputs are checked beside them."""
    definition, is_backward = function._definition, function._is_backward
    if has_indices and (is_backward or not definition):
        raise InputError(
            "`indices` go with the built-in selections. Have the function return its values "
            "and indices, and pass both as `actual`."
        )
    if definition is None:
        allow, accumulate = given.pop("allow", None), given.pop("accumulate", None)
        accumulate = None if accumulate is None else checked_float("accumulate", accumulate).name
        ours = {"allow": checked_causes(allow), "accumulate": accumulate}
        return given | {name: value for name, value in ours.items() if value}
    if has_indices and definition.index_twin is None:
        raise InputError(
            f"`indices` go with the values of min, max or absmax, not with {definition.name}. "
            "For an op that gives indices alone, pass them as `actual`."
        )
    params = checked_parameters(definition, given, has_indices)
    _check_inputs(definition, [n for n in inputs if not (is_backward and n == GRAD_OUTPUT)], params)
    for name in ("rounding", "clamp", "to"):
        if is_backward and params.get(name):
            raise InputError(
                f"{function.name} is judged as a program, which takes no {name}=. Leave it "
                "out: each output is judged in its own type, rounded to nearest."
            )
    return params


def checked_parameters(
    definition: Definition, given: Mapping[str, Any], has_indices: bool
) -> dict[str, Any]:
    defaults = _defaults(definition, has_indices)
    choices = {"rounding": ROUNDING_MODES, "ties": ("first", "last", "any"), **definition.choices}
    checked: dict[str, Any] = {}
    for name, value in given.items():
        if name not in defaults:
            raise unknown(f"parameter of {definition.name}:", name, defaults)
        if name == "allow" and name not in definition.parameters:
            checked |= {name: causes} if (causes := checked_causes(value)) else {}
        elif value is not None or name not in ("to", "accumulate", "rounding"):
            checked[name] = _checked(name, plain(value), defaults[name], choices.get(name))
    return checked


def _checked(name: str, value: Any, default: Any, choices: tuple[str, ...] | None) -> Any:
    if name == "axis":
        return value
    if name in ("to", "accumulate"):
        return (format_of(value) if name == "to" else checked_float(name, value)).name
    if choices is not None:
        if value not in choices:
            raise unknown(f"value of {name}:", value, choices)
    elif isinstance(default, bool):
        if value not in (True, False):
            raise InputError(f"{name}={value!r} must be True or False.")
        return bool(value)
    elif isinstance(default, str):
        if not isinstance(value, str):
            raise InputError(f"{name}={value!r} must be a string, such as {default!r}.")
    elif not (isinstance(value, int | float) and abs(value) <= FLOAT64.largest):
        raise InputError(f"{name}={value!r} must be a finite number, such as {default}.")
    return value


def _check_inputs(definition: Definition, inputs: Collection[str], params: Mapping) -> None:
    allowed = [*definition.inputs, *(["prior"] if definition.scaled else [])]
    for name in inputs:
        if name not in allowed:
            raise unknown(f"input of {definition.name}:", name, allowed)
    for name, required in definition.inputs.items():
        if required and name not in inputs:
            raise InputError(f"{definition.name} needs the input {name!r}. Add it to `inputs`.")
    if definition.scaled and params.get("beta", 0) != 0 and "prior" not in inputs:
        raise InputError(
            f"beta={params['beta']} blends in what the output held before. "
            "Add that to `inputs` as 'prior', or leave beta out."
        )


def checked_float(role: str, dtype: object) -> Format:
    if (fmt := format_of(dtype)).is_integer:
        raise InputError(
            f"{role}={fmt} is not a floating-point type. Try 'float32', or leave it out: "
            "arithmetic from integers to integers is exact by default."
        )
    return fmt


def checked_tolerance(tolerance: object) -> str | tuple[float, float] | None:
    if tolerance is None:
        return None
    if isinstance(tolerance, str):
        if tolerance.lower() not in TOLERANCE_NAMES:
            raise unknown("tolerance", tolerance, TOLERANCE_NAMES)
        return tolerance.lower()
    pair = plain(tolerance)
    if isinstance(pair, tuple) and len(pair) == 2:
        rtol, atol = pair
        if all(isinstance(v, numbers.Real) and 0 <= float(v) < math.inf for v in pair):
            return float(rtol), float(atol)
    raise InputError(
        f"tolerance={tolerance!r} must be (rtol, atol), finite and not negative, or one of: "
        f"{', '.join(TOLERANCE_NAMES)}."
    )


def checked_causes(allow: object) -> tuple[str, ...]:
    listed = () if allow is None else (allow,) if isinstance(allow, str) else allow
    if not isinstance(listed, Iterable):
        raise InputError(f"allow={allow!r} must list causes, as in ['narrow_intermediate'].")
    causes = list(listed)
    for cause in causes:
        if cause not in CAUSES:
            raise unknown("cause in `allow`:", cause, sorted(CAUSES))
    return tuple(sorted(set(causes)))
