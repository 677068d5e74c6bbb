"""Take in a kernel's tensors and destination, and match them with a program's outputs."""

import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np

from numtoolkit._engine.evaluation import Evaluator
from numtoolkit._engine.tensors import Borrowed, as_tensor, is_resident, native
from numtoolkit._errors import InputError
from numtoolkit._floats.arrays import (
    Array,
    PrintedArray,
    Shape,
    row_major_strides,
    with_uncertainty,
)
from numtoolkit._floats.formats import Format, format_of
from numtoolkit._graph import build
from numtoolkit._graph.nodes import VIEWS, Node, constant, substitute, walk
from numtoolkit._graph.program import INDICES, SINGLE, Program
from numtoolkit._importers.formula import differ_by_ones
from numtoolkit._importers.function import Function, Trace
from numtoolkit._importers.tracing import GRAD_OUTPUT, named_leaves
from numtoolkit._ops.definition import Definition
from numtoolkit._wording import listing

_MOST_WORK = 1 << 20  # steps, to prove that two interleaved views have no element in common
UNCHANGEABLE = (
    "A case is checked when it is made, and cannot be changed. Make another: "
    "nt.Case(case.op, case.inputs, actual, **case.params)."
)


@dataclass(frozen=True, eq=False)
class Destination:
    """The whole buffer that a kernel wrote a view of. Strides and offset count elements.

    A buffer of several axes is taken in row-major order. Strides default to a packed view's.
    """

    before: Array
    after: Array
    shape: Shape
    strides: Shape = None  # type: ignore[assignment]
    offset: int = 0

    def __post_init__(self) -> None:
        try:
            shape, offset = tuple(map(operator.index, self.shape)), operator.index(self.offset)
            given = row_major_strides(shape) if self.strides is None else self.strides
            strides = tuple(map(operator.index, given))
        except TypeError:
            raise InputError(
                f"A destination's shape {self.shape!r}, strides {self.strides!r} and offset "
                f"{self.offset!r} must be whole numbers, counted in elements."
            ) from None
        before, after = (native(as_tensor(getattr(self, n), n)) for n in ("before", "after"))
        vars(self).update(before=before, after=after, shape=shape, strides=strides, offset=offset)
        if (before.shape, before.dtype) != (after.shape, after.dtype):
            raise InputError(
                f"The destination is {before.dtype} {before.shape} before, but {after.dtype} "
                f"{after.shape} after. Capture the same buffer both times."
            )
        if len(strides) != len(shape) or min(shape, default=0) < 0:
            raise InputError(
                f"The destination's shape {shape} and strides {strides} do not describe "
                "a view. Give one length and one stride for each axis."
            )
        spans = [(size - 1) * step for size, step in zip(shape, strides, strict=True)]
        first = offset + sum(span for span in spans if span < 0)
        last = offset + sum(span for span in spans if span > 0)
        if 0 not in shape and (first < 0 or last >= after.size):
            raise InputError(
                f"The destination's view reaches elements {first} to {last}, but the buffer has "
                f"{after.size}. Strides and offset count elements, not bytes."
            )

    def _view(self, buffer: np.ndarray) -> np.ndarray:
        """The view into `buffer`, which is as large as the destination."""
        flat = np.ascontiguousarray(buffer).reshape(-1)
        strides = [stride * flat.itemsize for stride in self.strides]
        bits = flat.view(f"u{flat.itemsize}")[self.offset :]
        return np.lib.stride_tricks.as_strided(bits, self.shape, strides).view(flat.dtype)


class FixedDict(dict[str, Any]):
    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(UNCHANGEABLE)

    __setitem__ = __delitem__ = __ior__ = _refuse
    clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def checked_tensor(value: object, name: str) -> Array:
    tensor = as_tensor(value, name)
    printed = value.uncertainty if isinstance(value, PrintedArray) else None
    return with_uncertainty(tensor, printed) if printed else tensor


def checked_destination(given: Any) -> Destination | None:
    try:
        return given if isinstance(given, Destination | None) else Destination(**given)
    except TypeError:
        raise InputError(
            f"`destination` is a {type(given).__name__} that does not describe a view. "
            "Pass nt.Destination(before, after, shape, strides, offset)."
        ) from None


def checked_output(
    given: Any, name: str, is_structured: bool, destination: Destination | None = None
) -> Any:
    """Return the same structure, of arrays that are ours to read."""
    if is_structured and destination is None and isinstance(given, Mapping):
        return FixedDict({k: checked_output(t, f"{name}[{k!r}]", True) for k, t in given.items()})
    if is_structured and destination is None and isinstance(given, tuple | list):
        return tuple(checked_output(t, f"{name}[{i}]", True) for i, t in enumerate(given))
    given = None if given is None else checked_tensor(given, name)
    if destination is None:
        return given
    view = destination._view(destination.after)
    if given is not None and (given.shape, native(given).tobytes()) != (view.shape, view.tobytes()):
        raise InputError(
            "`actual` is not what the destination's view holds afterwards. "
            "Leave `actual` out, or check the view's shape, strides and offset."
        )
    return view


def wanted_gradients(
    function: Function, inputs: Mapping[str, Array], actual: Any
) -> list[str] | None:
    if not function._is_backward:
        return None
    arguments = [name for name in inputs if name.split(".")[0] != GRAD_OUTPUT]
    if len(arguments) == len(inputs):
        raise InputError(
            f"A backward pass needs the input {GRAD_OUTPUT!r}, the gradient that the kernel "
            "was given. Add it to `inputs` under that name."
        )
    floats = [name for name in arguments if not format_of(inputs[name].dtype).is_integer]
    if actual is None:
        return floats if function._earlier is None else list(function._earlier.program.outputs)
    if not isinstance(actual, Mapping):
        raise InputError(
            "For a backward pass, `actual` must say whose gradient each tensor is, as in "
            f"{{{(floats or ['x'])[0]!r}: gradient}}."
        )
    return [name for name, _ in named_leaves(actual)]


def matched(function: Function, role: str, given: Any) -> dict[str, Array]:
    """Return the tensors of a structure, by the names of a traced function's outputs."""
    assert function._earlier is not None
    outputs, geometry = function._earlier.program.outputs, function._earlier.geometry
    tensors = dict(named_leaves(given))
    if len(tensors) == len(outputs) == 1 and {*tensors, *outputs} == {SINGLE, "0"}:
        tensors = dict(zip(outputs, tensors.values(), strict=True))
    if given is not None and not tensors:
        raise InputError(f"`{role}` holds no tensor. Pass at least one of the outputs.")
    for name, tensor in tensors.items():
        label, shape = f"`{role}`" if name == SINGLE else f"`{role}[{name!r}]`", tuple(tensor.shape)
        if name not in outputs:
            returned = listing([repr(one) for one in outputs], 12)
            raise InputError(
                f"{label} matches no output: {function} returns "
                f"{'one tensor' if SINGLE in outputs else f'the outputs {returned}'}. "
                f"Give `{role}` the same structure, with None for an output to leave out."
            )
        if geometry is not None:
            geometry.check_output(role, shape)
        elif function._definition and differ_by_ones(shape, outputs[name].shape):
            tensors[name] = tensor.reshape(outputs[name].shape)
        elif shape != outputs[name].shape:
            raise InputError(
                f"{label} has shape {shape}, but {function} gives {outputs[name].shape}. "
                "Check whether it was captured flat, transposed or with padding."
            )
    return tensors


@lru_cache(256)
def in_shapes(program: Program, shapes: tuple[tuple[str, Shape], ...]) -> Program:
    """Return the program with these outputs reshaped, as where a kernel keeps the reduced axes."""
    outputs = {name: build.reshape(program.outputs[name], shape) for name, shape in shapes}
    return replace(program, outputs={**program.outputs, **outputs})


def check_types(definition: Definition, trace: Trace, types: Mapping[str, Format], to: Any) -> None:
    """Refuse a formula's outputs if their types cannot hold its result."""
    if to is not None and format_of(to) is not types[SINGLE]:
        raise InputError(
            f"`actual` is {types[SINGLE]}, but to={to!r}. "
            "Pass the output in the type that the kernel wrote, or leave `to` out."
        )
    if (geometry := trace.geometry) is None:
        return
    length = geometry.length
    if types[SINGLE].is_bool and not length and any(n.op == "max" for n in trace.program.nodes):
        raise InputError("A maximum of no elements is -inf, which bool cannot hold. Cast to float.")
    if not (definition.returns_indices or INDICES in types):
        return
    op, role = definition.index_twin or definition.name, "indices" if INDICES in types else "actual"
    if not (fmt := types.get(INDICES, types[SINGLE])).is_integer:
        raise InputError(
            f"{op} gives indices, but `{role}` is {fmt}. "
            f"Pass integers, or use {op.removeprefix('arg')!r} for the values."
        )
    if not length and 0 not in geometry.output_shape:
        raise InputError(
            f"{op} over axes {geometry.axes} of shape {geometry.shape} has no element "
            "to point at. Reduce over axes that are not empty."
        )
    if length - 1 > fmt.largest:
        raise InputError(
            f"{fmt} cannot hold indices up to {length - 1}. "
            "Pass them in the type that the kernel wrote."
        )


def refuse_missing(names: Iterable[str], given: Any, what: str, op: str) -> None:
    """Refuse a structure that has neither a tensor nor None for one of the named outputs."""
    if missing := [repr(name) for name in names if not _mentions(given, name)]:
        raise InputError(
            f"{what} has nothing for {listing(missing, 12)} among the outputs of {op}. "
            "Give it the same structure, with None for an output to leave out."
        )


def _mentions(tree: Any, name: str) -> bool:
    if not isinstance(tree, Mapping | tuple | list):
        return True
    items = tree.items() if isinstance(tree, Mapping) else enumerate(tree)
    return any(
        name == str(key) or (name.startswith(f"{key}.") and _mentions(item, name[len(f"{key}.") :]))
        for key, item in items
    )


def refuse_overwritten(
    program: Program, inputs: Mapping[str, Array], outputs: Mapping[str, Array]
) -> None:
    """Raise `InputError` if an output shares memory with a tensor that the program reads.

    An output that is the very view which the program takes of that tensor is harmless.
    """
    written = {name: _footprint(tensor) for name, tensor in outputs.items()}
    for leaf in (node for node in program.nodes if node.kind in ("input", "constant")):
        read = _footprint(inputs[leaf.name] if leaf.kind == "input" else leaf.value)
        for name, output in written.items():
            if _overlap(read, output) and not _is_view(program.outputs[name], leaf, read, output):
                whose = f"`{leaf.name}`" if leaf.name else "a tensor that the function uses"
                raise InputError(
                    f"{f'The output {name!r}' if name else '`actual`'} shares memory with {whose}, "
                    "so the values that the kernel read may be lost. If the kernel works in "
                    "place, run it on a copy, and pass the original as the input."
                )


def _is_view(root: Node, leaf: Node, read: np.ndarray, output: np.ndarray) -> bool:
    """Return whether `root` only picks from `leaf`, and picks the output's own addresses."""
    only_moves = all(node.kind in VIEWS or not node.args for node in walk([root]))
    if not only_moves or read.itemsize != output.itemsize:
        return False
    (moved,) = substitute([root], {leaf: constant(_addresses(read))})
    if any(node.kind == "input" for node in walk([moved])):
        return False
    return np.array_equal(Evaluator({})(moved).value.ravel(), _addresses(output).ravel())


def _addresses(array: np.ndarray) -> np.ndarray:
    steps = map(operator.mul, np.indices(array.shape, sparse=True), array.strides)
    return np.asarray(sum(steps, array.ctypes.data), np.int64)


def _overlap(a: np.ndarray, b: np.ndarray) -> bool:
    try:
        return np.shares_memory(a, b, max_work=_MOST_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _footprint(tensor: Array) -> np.ndarray:
    """Return an array at the tensor's addresses. Never read it: they may be a GPU's."""
    tensor = tensor.bits if isinstance(tensor, Borrowed) else tensor
    if 0 in tensor.shape:
        return np.empty(0)
    if hasattr(tensor, "data_ptr"):
        start, strides = tensor.data_ptr(), tensor.stride()
    elif is_resident(tensor) and len(tensor.devices()) == 1:
        start, strides = tensor.unsafe_buffer_pointer(), row_major_strides(tensor.shape)
    else:
        return np.asarray(tensor)
    size = tensor.dtype.itemsize
    layout: dict[str, object] = {"shape": tuple(tensor.shape), "typestr": f"|V{size}", "version": 3}
    layout |= {"strides": tuple(size * step for step in strides), "data": (start, True)}
    return np.asarray(SimpleNamespace(__array_interface__=layout))
