"""Check a case's parameters, and put them in the plain form that a file can hold."""

import math
import numbers
import re
import textwrap
from collections.abc import Iterable, Mapping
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
_CHOICES: dict[str, tuple[str, ...]] = {"nan": ("propagate", "skip"), "rounding": ROUNDING_MODES}
_CHOICES["ties"] = ("first", "last", "any")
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
    formula = definition.trace(definition.inputs, {})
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
    function: Function, inputs: Mapping[str, Any], given: Mapping[str, Any], has_indices: bool
) -> dict[str, Any]:
    """Return a case's parameters, checked. The names of an op's inputs are checked beside them."""
    if has_indices and not (function._formula and function._formula.index_twin):
        raise InputError(
            f"`indices` go with the values of min, max or absmax, not with {function.name}. "
            "Pass all that it returns, indices included, as `actual`."
        )
    params = checked_parameters(function._definition, given, has_indices)
    if function._library == "own":
        _check_names(function, inputs, params)
    for name in ("rounding", "clamp", "to"):
        if function._is_backward and function._definition and params.get(name):
            raise InputError(
                f"{function.name} is judged as a program, which takes no {name}=. Leave it "
                "out: each output is judged in its own type, rounded to nearest."
            )
    return params


def checked_parameters(
    definition: Definition | None, given: Mapping[str, Any], has_indices: bool
) -> dict[str, Any]:
    """Return those that say something. Without a formula, a function's own pass as they are."""
    defaults = _defaults(definition, has_indices) if definition else dict.fromkeys(CASE_PARAMETERS)
    users = definition.parameters if definition and not definition.is_built_in else ()
    checked = {}
    for name, value in given.items():
        if name not in defaults:
            if definition:
                raise unknown(f"parameter of {definition.name}:", name, defaults)
            checked[name] = value
        elif name == "allow" and name not in users:
            checked |= {name: causes} if (causes := checked_causes(value)) else {}
        elif value is not None or name not in ("to", "accumulate", "rounding"):
            choices = None if name in users else _CHOICES.get(name)
            checked[name] = _checked(name, plain(value), defaults[name], choices)
    return checked


def _checked(name: str, value: Any, default: Any, choices: tuple[str, ...] | None) -> Any:
    if name == "axis":
        return value
    if name in ("to", "accumulate"):
        return (format_of(value) if name == "to" else checked_float(name, value)).name
    if choices and value not in choices:
        raise unknown(f"value of {name}:", value, choices)
    if isinstance(default, bool):
        if value not in (True, False):
            raise InputError(f"{name}={value!r} must be True or False.")
        return bool(value)
    if isinstance(default, str):
        if not isinstance(value, str):
            raise InputError(f"{name}={value!r} must be a string, such as {default!r}.")
    elif not (isinstance(value, int | float) and abs(value) <= FLOAT64.largest):
        raise InputError(f"{name}={value!r} must be a finite number, such as {default}.")
    return value


def _check_names(op: Function, inputs: Mapping[str, Any], params: Mapping[str, Any]) -> None:
    """Refuse what a formula or a built-in program does not take, or needs and is not given."""
    if definition := op._definition:
        known = {**definition.inputs, **({"prior": False} if definition.scaled else {})}
        inputs = {name: tensor for name, tensor in inputs.items() if tensor is not None}
    else:
        arguments = (one for one in op._signature.values() if one.kind is not one.KEYWORD_ONLY)
        known = {one.name: one.default is one.empty for one in arguments}
    for name in inputs:
        if name not in known and not (op._is_backward and name == GRAD_OUTPUT):
            raise unknown(f"input of {op}:", name, known)
    for name, value in params.items():
        if name in known and value is not None:
            raise InputError(f"{name!r} is an input of {op}. Move it into `inputs`.")
        if not definition and name not in (*op._signature, *CASE_PARAMETERS):
            taken = [one for one in (*op._signature, *CASE_PARAMETERS) if one not in known]
            raise unknown(f"parameter of {op}:", name, taken)
    for name, is_required in known.items():
        if is_required and inputs.get(name) is None:
            raise InputError(f"{op} needs the input {name!r}. Add it to `inputs`.")
    if definition and definition.scaled and params.get("beta") and "prior" not in inputs:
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
    is_pair = isinstance(pair, tuple) and len(pair) == 2
    if is_pair and all(isinstance(v, numbers.Real) and 0 <= float(v) < math.inf for v in pair):
        return float(pair[0]), float(pair[1])
    raise InputError(
        f"tolerance={tolerance!r} must be (rtol, atol), finite and not negative, or one of: "
        f"{', '.join(TOLERANCE_NAMES)}."
    )


def checked_causes(allow: object) -> tuple[str, ...]:
    listed = () if allow is None else (allow,) if isinstance(allow, str) else allow
    if not isinstance(listed, Iterable):
        raise InputError(f"allow={allow!r} must list causes, as in ['narrow_intermediate'].")
    for cause in (causes := list(listed)):
        if cause not in CAUSES:
            raise unknown("cause in `allow`:", cause, sorted(CAUSES))
    return tuple(sorted(set(causes)))
