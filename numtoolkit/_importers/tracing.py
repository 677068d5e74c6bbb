"""What every importer is given, and the help that they share."""

import functools
import inspect
import itertools
import linecache
import sys
import sysconfig
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from types import CodeType
from typing import Any

import numpy as np

from numtoolkit._engine.evaluation import Evaluator
from numtoolkit._engine.tensors import as_tensor, native
from numtoolkit._errors import InputError, unknown
from numtoolkit._floats.arrays import Array, Shape
from numtoolkit._floats.formats import BFLOAT16, FLOAT16, FLOAT32, Format, format_of
from numtoolkit._graph import build
from numtoolkit._graph.nodes import Node, Origin, constant, given, walk
from numtoolkit._graph.program import SINGLE
from numtoolkit._graph.structure import integer_nodes
from numtoolkit._interpreters.variance import Level, Spread, Variance
from numtoolkit._process import exclusive, silenced
from numtoolkit._wording import listing

GRAD_OUTPUT = "grad_output"
_PROBES = 8  # runs on perturbed inputs, for a primitive that has no rule
_LUCKIEST = 32  # times its own deviation that an element may borrow from the others
_ROUGHEST = 0.01  # the relative error of a float32 run, beyond which it is no rounding
_LIBRARIES = ("torch", "jax", "jaxlib", "numpy", "scipy", "einops", "opt_einsum", "numtoolkit")
_RUNNERS = {"jax": "jaxpr", "torch": "pytorch.untraced"}  # each has `run(call)`


@dataclass
class Tracing:
    """One call of a function. An importer turns it into nodes, by the names of the outputs."""

    function: Callable[..., Any]
    inputs: Mapping[str, Array]  # NumPy or JAX arrays; a gradient's are named as `seed_name` says
    params: Mapping[str, Any]
    gradients: Sequence[str] | None = None  # for a backward pass, the inputs whose gradient to give
    devices: Mapping[str, Any] = field(default_factory=dict)  # of the user's PyTorch tensors
    # Of the same tensors, by name and shape. Any other input is taken to be contiguous.
    strides: Mapping[tuple[str, Shape], Shape] = field(default_factory=dict)
    follows_values: bool = False
    formats: dict[str, Format] = field(default_factory=dict)  # of the outputs, as it returns them
    structure: Any = True  # what the function returned, with True for each leaf

    @functools.cached_property
    def nodes(self) -> dict[str, Node]:
        return {n: given(n, t.shape, format_of(t.dtype)) for n, t in self.inputs.items()}

    @property
    def arguments(self) -> list[str]:
        """The inputs that go to the function itself."""
        is_backward = self.gradients is not None
        return [n for n in self.inputs if not (is_backward and n.split(".")[0] == GRAD_OUTPUT)]

    def call(self, tensors: Mapping[str, Any]) -> Any:
        """The function's result. Frames outside this call are not the function's."""
        # Wrappers such as `vmap` and `grad` treat arguments by their position.
        parameters = parameters_in(self.function).values()
        positional = (one.name for one in parameters if one.kind <= one.POSITIONAL_OR_KEYWORD)
        leading = list(itertools.takewhile(tensors.__contains__, positional))
        named = {name: x for name, x in tensors.items() if name not in leading}
        result = self.function(*(tensors[name] for name in leading), **named, **self.params)
        self.structure = with_leaves(result, lambda *_: True)
        return result

    def checked_gradients(self, weights: Mapping[str, Any] = {}) -> Sequence[str]:
        """Return `gradients`, which must name float inputs, or a module's trained `weights`."""
        for name in self.gradients or ():
            if name not in (known := [*weights, *self.arguments]):
                raise unknown("input for a gradient:", name, known)
            x = self.inputs.get(name)
            if not weights[name].requires_grad if x is None else format_of(x.dtype).is_integer:
                raise InputError(f"{name!r} can have no gradient. Leave it out of `actual`.")
        return self.gradients or ()

    def seeds(self, outputs: Mapping[str, Any]) -> dict[str, Node]:
        """The gradient given for each output that has one. Outputs need only a `shape`."""
        found = {n: self.nodes[seed_name(n)] for n in outputs if seed_name(n) in self.nodes}
        if not found and GRAD_OUTPUT in self.nodes:
            found = {next(iter(outputs)): self.nodes[GRAD_OUTPUT]}
        if not found:
            raise InputError(
                f"A backward pass needs the input {GRAD_OUTPUT!r}. Add it to `inputs`."
            )
        for name, seed in found.items():
            if seed.shape != tuple(outputs[name].shape):
                raise InputError(
                    f"`{seed.name}` has shape {seed.shape}, but the function gives "
                    f"{tuple(outputs[name].shape)}. Pass the gradient that the kernel was given."
                )
        return found

    def failure(self, error: Exception, library: str) -> InputError:
        """For what the function raised while it was traced."""
        if isinstance(error, InputError):
            return error
        advice = (
            f"It was called with {listing([*self.arguments, *self.params], 12)} by name, as a "
            f'{library} function. If it is in another library, say so: nt.function(f, "torch"), '
            'or "jax".'
        )
        said = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        return refusal(f"raised {said}", advice, raised_at(error))

    def estimate(self, node: Node, level: Level = Level.WORKING) -> Spread:
        """Return a node's value on these inputs, for code that branches on it or has no rule."""
        nodes = walk([node])
        self.follows_values |= any(one.kind == "input" for one in nodes)
        narrow = (s.format for s in self.nodes.values() if s.format in (FLOAT16, BFLOAT16))
        variance = Variance(FLOAT32, next(narrow, None), level, integer_nodes(nodes))
        return Evaluator(self.inputs, variance)(node)

    def values(self, node: Node) -> np.ndarray:
        return np.asarray(self.estimate(node).value)

    def opaque(
        self, name: str, run: Callable[..., Sequence[Any]], operands: Sequence[Node], is_exact: bool
    ) -> list[Node]:
        """The outputs of a primitive that has no rule, as the library computes them.

        `run(dtype, *values)` calls it with its floats in `dtype`. The deviation is how far the
        result moves when the operands do, and how far the library's own float32 run is off.
        An exact result, such as a count or some bits, has none, and its `dtype` is None.
        """
        if is_exact:
            return [constant(result) for result in run(None, *map(self.values, operands))]
        spreads = [self.estimate(operand, Level.DECLARED) for operand in operands]
        integers, random = integer_nodes(walk(operands)), np.random.default_rng(0)

        def nudged(operand: Node, x: Spread) -> np.ndarray:
            if operand in integers:
                return np.asarray(x.value)
            variance = (x.value * FLOAT32.epsilon) ** 2 + (0 if x.variance is None else x.variance)
            noise = np.nan_to_num(variance**0.5, posinf=0) * random.choice((-1, 1), x.value.shape)
            return np.asarray(x.value + noise)

        def deviation(value: np.ndarray, single: np.ndarray, *probes: np.ndarray) -> np.ndarray:
            others = (x if x.shape == value.shape else value for x in (single, *probes))
            moved = np.nan_to_num([(other - value) ** 2 for other in others], posinf=0)
            rounding = np.nan_to_num(4 * FLOAT32.epsilon * value, posinf=0, neginf=0) ** 2
            # Memory that the primitive left unwritten says nothing of the other elements.
            typical = np.mean(moved[0] * (moved[0] < (_ROUGHEST * value) ** 2))
            own = 4 * moved[1:].mean(0) + moved[0] + rounding
            return np.sqrt(own + np.minimum(typical, _LUCKIEST**2 * own))

        values = [np.asarray(x.value) for x in spreads]
        with np.errstate(all="ignore"):
            runs = [run(np.float64, *values), run(np.float32, *values)]
            runs += [run(np.float64, *map(nudged, operands, spreads)) for _ in range(_PROBES)]
            return [
                build.opaque(name, first, np.asarray(deviation(first, *rest)))
                if first.dtype.kind == "f" and first.size
                else constant(first)
                for first, *rest in zip(*runs, strict=True)
            ]


def parameters_in(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function).parameters
    except (TypeError, ValueError):  # built in, with no signature to read
        return {}


def seed_name(output: str) -> str:
    return GRAD_OUTPUT if output == SINGLE else f"{GRAD_OUTPUT}.{output}"


def named_leaves(tree: Any, prefix: str = SINGLE) -> Iterator[tuple[str, Any]]:
    """The leaves of nested tuples, lists and dicts, but for None, with names such as "0.keys"."""
    if isinstance(tree, Mapping | tuple | list):
        for key, item in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from named_leaves(item, f"{prefix}.{key}" if prefix else str(key))
    elif tree is not None:
        yield prefix, tree


def with_leaves(tree: Any, change: Callable[[str, Any], Any], prefix: str = SINGLE) -> Any:
    """The same structure, in dicts and tuples, with `change(name, leaf)` for each leaf."""
    if not isinstance(tree, Mapping | tuple | list):
        return None if tree is None else change(prefix, tree)
    items = tree.items() if isinstance(tree, Mapping) else enumerate(tree)
    made = {k: with_leaves(v, change, f"{prefix}.{k}" if prefix else str(k)) for k, v in items}
    return made if isinstance(tree, Mapping) else tuple(made.values())


def leaves(tree: Any) -> Iterator[Any]:
    """Yield all that is in an operator's arguments. A pytree would take several times as long."""
    if type(tree) in (list, tuple, dict):
        for item in tree.values() if type(tree) is dict else tree:
            yield from leaves(item)
    else:
        yield tree


def mapped(change: Callable[[Any], Any], tree: Any, only: Any = object) -> Any:
    if type(tree) is dict:
        return {key: mapped(change, item, only) for key, item in tree.items()}
    if type(tree) in (list, tuple):
        return type(tree)(mapped(change, item, only) for item in tree)
    return change(tree) if isinstance(tree, only) else tree


def refusal(what: str, advice: str, origin: Origin | None = None) -> InputError:
    """Return the error for what the function does at `origin`, or else at the step it is now at."""
    origin = origin or current_origin()
    where = f" ({Path(origin.file).name}, {origin})" if origin else ""
    return InputError(f"The function {what}{where}. {advice}")


def cannot_judge(name: str, library: str, error: Exception, at: Origin | None = None) -> InputError:
    said = str(error).strip().partition("\n")[0].rstrip(".")
    cause = f"{said}." if isinstance(error, InputError) else f"{library} says: {said}."
    advice = f"{cause} Write that step in plainer operations."
    return refusal(f"uses {name}, which cannot be judged", advice, at)


def is_random(name: str, origin: Origin | None = None) -> InputError:
    advice = "Pass the random numbers or the mask as an input, or call .eval() on a module."
    return refusal(f"is random: it uses {name}", advice, origin)


@functools.cache
def is_users(file: str) -> bool:
    """Whether a file is the reference's own, and not an array library's or Python's."""
    parts = Path(file).parts
    if "site-packages" in parts:
        return parts[parts.index("site-packages") + 1] not in _LIBRARIES
    homes = (sysconfig.get_path("stdlib"), str(Path(__file__).parents[1]), "<frozen")
    return not file.startswith(homes)


def current_origin() -> Origin | None:
    """The step that the innermost frame of the user's function is at."""
    frame: Any = sys._getframe(1)
    while frame is not None and frame.f_code is not Tracing.call.__code__:
        if is_users(frame.f_code.co_filename):
            return origin_in(frame.f_code, frame.f_lasti)
        frame = frame.f_back
    return None


def raised_at(error: Exception) -> Origin | None:
    origin, entry = None, error.__traceback__
    while entry is not None:
        if is_users(entry.tb_frame.f_code.co_filename):
            origin = origin_in(entry.tb_frame.f_code, entry.tb_lasti)
        entry = entry.tb_next
    return origin


@functools.lru_cache(4096)
def origin_in(code: CodeType, instruction: int) -> Origin:
    first, last, start, stop = next(itertools.islice(code.co_positions(), instruction // 2, None))
    line = first or code.co_firstlineno
    lines = [
        linecache.getline(code.co_filename, n).encode() for n in range(line, (last or line) + 1)
    ]
    lines[-1] = lines[-1][:stop]
    lines[0] = lines[0][start:]
    text = " ".join(b" ".join(lines).decode(errors="replace").split())
    return Origin(text or code.co_name, code.co_filename, line)


def own_outputs(library: str, call: Tracing) -> dict[str, np.ndarray]:
    """Return the outputs by name; none where the library has no way to compute them.

    The inputs must be NumPy arrays that the function may overwrite.
    """
    outputs = {}
    with exclusive(), silenced(), np.errstate(all="ignore"):
        if library in _RUNNERS:
            outputs = import_module(f"numtoolkit._importers.{_RUNNERS[library]}").run(call)
        elif library == "numpy" and call.gradients is None:
            outputs = dict(named_leaves(call.call(call.inputs)))
    return {n: np.array(native(as_tensor(x, n))) for n, x in outputs.items() if hasattr(x, "dtype")}
