"""The op that `--op` names: one that is defined, or a function in a module."""

import sys
from types import ModuleType
from typing import Any

from numtoolkit._case.op_imports import import_named
from numtoolkit._errors import InputError
from numtoolkit._importers.function import Function, backward, function
from numtoolkit._ops.definition import Op, definition_of, is_program_op


def readings_of(name: str, library: str | None, is_backward: bool) -> list[Any]:
    """The ops to try, in order. Files do not say in which library a function is written."""
    if ":" not in name:
        found: Any = name if is_program_op(name) else Op(definition_of(name))
    else:
        found = import_named("--op", name)
    if isinstance(found, str | Op) or (isinstance(found, Function) and found._library):
        ops = [found]
    elif callable(found) or isinstance(found, Function):
        ops = [function(found, one) for one in ([library] if library else _libraries_near(found))]
    else:
        raise InputError(f"--op {name} is a {type(found).__name__}. Name a function.")
    return [backward(op) for op in ops] if is_backward else ops


def _libraries_near(found: Any) -> list[str]:
    """Those that its module has imported, and NumPy. Any that it names itself comes first."""
    code = found._code if isinstance(found, Function) else found
    code = getattr(code, "func", code)
    names = getattr(code, "__globals__", None) or vars(sys.modules[type(code).__module__])
    own = getattr(getattr(code, "__code__", None), "co_names", ())
    values = [code, *(names[name] for name in own if name in names), *list(names.values())]
    homes = (v.__name__ if isinstance(v, ModuleType) else _module_of(v) for v in values)
    packages = (home.partition(".")[0].replace("jaxlib", "jax") for home in homes)
    return [p for p in dict.fromkeys((*packages, "numpy")) if p in ("torch", "jax", "numpy")]


def _module_of(value: object) -> str:
    return str(getattr(value, "__module__", None) or type(value).__module__)
