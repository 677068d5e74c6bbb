"""Call a user's kernel on a case's inputs."""

import inspect
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from numtoolkit._case.case import Case
from numtoolkit._engine.tensors import as_tensor, native
from numtoolkit._errors import InputError
from numtoolkit._ops.definition import SCALING

Kernel: TypeAlias = Callable[..., Any]


def settings_of(case: Case) -> dict[str, Any]:
    """All that a kernel may ask for by name, beside the inputs, with defaults filled in."""
    problem, definition = case._plan.problem, case._definition
    assert definition is not None
    defaults = {
        **(SCALING if definition.scaled else {}),
        **definition.parameters,
        "axis": problem.axes if definition.axis is None else definition.axis,
        "rounding": problem.store.rounding_mode,
        "clamp": False,
    }
    given = {name: value for name, value in case.params.items() if value is not None}
    return defaults | given | {"op": case.op, "to": problem.store.format.dtype}


def with_output_of(kernel: Kernel, case: Case) -> Case:
    """The case, with the kernel's output as `actual`. The kernel gets copies of the inputs.

    A selection may return (values, indices). Any failure is an InputError with the kernel's words.
    """
    if not callable(kernel):
        raise InputError(f"The kernel {kernel!r} is not callable. Pass a function of the inputs.")
    try:
        named = set(inspect.signature(kernel).parameters)
    except ValueError:  # built in, with no signature to read
        named = set()
    arguments = {name: value for name, value in settings_of(case).items() if name in named}
    arguments |= {name: np.array(native(t), order="C") for name, t in case.inputs.items()}
    try:
        output = kernel(**arguments)
    except Exception as error:
        raise InputError(f"The kernel failed on {case}: {type(error).__name__}: {error}") from error
    indices = None
    if isinstance(output, tuple) and len(output) == 2:
        output, indices = output
    try:
        actual = np.array(native(as_tensor(output, "the kernel's output")))
        return case._replace(actual=actual, indices=indices, destination=None)
    except InputError as error:
        raise InputError(f"The kernel's output does not fit {case}: {error}") from None
