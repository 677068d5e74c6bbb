"""The pytest file and the C++ initialisers, with what a correct kernel may output."""

import re
import sys
import textwrap
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from numtoolkit._case.case import Case
from numtoolkit._case.live import Kernel
from numtoolkit._case.outputs import Destination
from numtoolkit._engine.evaluation import Evaluator
from numtoolkit._engine.passes import reference_of
from numtoolkit._engine.problem import ACTUAL
from numtoolkit._engine.tensors import native
from numtoolkit._errors import InputError
from numtoolkit._floats.formats import Format
from numtoolkit._floats.rounding import encode
from numtoolkit._graph.nodes import broadcast
from numtoolkit._graph.program import INDICES
from numtoolkit._interpreters.accumulate import rows_last
from numtoolkit._measure.check import check_case
from numtoolkit._reproducer.literals import (
    comment,
    cpp_vector,
    indented,
    printable,
    python_tensor,
    quoted,
)
from numtoolkit._reproducer.runners import runner_for
from numtoolkit._results.check import Check
from numtoolkit._shrinking.candidate import standing_out

MOST_LISTED = 10_000
MOST_PACKED = 1 << 22
_LARGEST = 1 << 24  # elements
_MOST_QUOTED = 80  # lines of the reference
_ENCODING = "# coding: utf-8"  # or Python would look for one in the names that follow

_TENSOR = '''\
def tensor(dtype, shape, bits, at=None):
    """From exact bit patterns, repeated to fill the shape, with exceptions by flat index."""
    patterns = np.resize(np.array(bits, f"u{np.dtype(dtype).itemsize}"), shape)
    for index, pattern in (at or {}).items():
        patterns.flat[index] = pattern
    return patterns.view(dtype)'''

_UNPACKED = """\
def unpacked(dtype, shape, text):
    data = zlib.decompress(base64.b64decode(text))
    return np.frombuffer(data, dtype).reshape(shape).copy()"""

_ASSERT_BETWEEN = """\
def as_array(output):
    if hasattr(output, "detach"):  # PyTorch's, of a type or on a device that NumPy may not read
        output = output.detach().cpu()
        output = output.double() if output.is_floating_point() else output
    return np.asarray(output)


def assert_between(actual, right, low, high):
    actual = as_array(actual).reshape(right.shape)
    with np.errstate(invalid="ignore"):
        good = ((low <= actual) & (actual <= high)) | (np.isnan(actual) & np.isnan(right))
    assert good.all(), f"got {actual[~good]} for {right[~good]}, at {np.flatnonzero(~good)}\""""


@dataclass(frozen=True, eq=False)
class Answer:
    right: np.ndarray
    low: np.ndarray
    high: np.ndarray
    observed: np.ndarray
    working: Format
    ties: list[list[int]] | None = None  # for each row, if any of its equal extremes may be chosen

    @property
    def is_exact(self) -> bool:
        return self.low.tobytes() == self.right.tobytes() == self.high.tobytes()


def _contents(case: Case, most: int) -> tuple[Check, dict[str, Answer], dict[str, np.ndarray]]:
    """Return the check, the answers by the prefix of their names, and the inputs."""
    _refuse_long(case.inputs.values(), most)
    check, start = check_case(case), "GRAD_" if case._is_backward else "OUTPUT_"
    answers = [_answer(check, name) for name in case._outputs]
    if case.destination is not None:
        answers = [_in_buffer(answers[0], case.destination)]
    _refuse_long([tensor for a in answers for tensor in (a.right, a.observed)], most)
    prefixes = [f"{start}{name}_" for name in _distinct_names([n.upper() for n in case._outputs])]
    is_plain = len(answers) == 1 or INDICES in case._outputs
    named = dict(zip(["", "INDICES_"] if is_plain else prefixes, answers, strict=False))
    return check, named, {name: native(tensor) for name, tensor in case.inputs.items()}


def _refuse_long(tensors: Collection[Any], most: int) -> None:
    size = sum(tensor.size for tensor in tensors)
    listed = size if size > _LARGEST else sum(int(standing_out(t).sum()) for t in tensors)
    if listed > most:
        raise InputError(
            f"A reproducer would have to list {listed:,} values, and the limit is {most:,}. "
            "Bisect further with a live kernel, or hand over the file from case.save(path)."
        )


def _distinct_names(texts: Collection[str]) -> list[str]:
    """Return each text in the characters of a name, or its place if two would be the same."""
    names = [re.sub(r"\W", "_", text, flags=re.ASCII) for text in texts]
    return names if len(set(names)) == len(names) else list(map(str, range(len(names))))


def _answer(check: Check, output: str) -> Answer:
    case, own, ties = check.case, check._outputs[output], None
    problem, observed = own.comparison._problem.on_host, native(case._outputs[output])
    if not own.outside:  # a mended kernel may round elsewhere
        problem = problem.but(level=problem.levels[-1])
    if problem.rows and any(node.name == ACTUAL for node in problem.nodes):
        rows, problem = problem.rows, problem.but(root=case._bound(output).root)
        # An index is the least or greatest of the positions where this condition holds.
        condition = broadcast(problem.root.args[0].args[0], rows.shape)
        is_extreme = reference_of(problem.but(root=condition))
        by_row = rows_last(is_extreme, rows.axes).reshape(rows.count, rows.length)
        ties = [np.flatnonzero(row).tolist() for row in by_row]
    store, fmt, budget = problem.store, problem.store.format, problem.budget()
    with np.errstate(all="ignore"):
        value, bound, also = budget.estimate(Evaluator(problem.inputs, budget)(problem.root))
        value = np.broadcast_to(np.asarray(value, problem.carrier), problem.shape)
        reach = np.where(np.isfinite(value), 0 if bound is None else bound, 0)
        ends = [store.round(v) for v in (value, value - reach, value + reach, *also)]
        least, most = (pick.reduce(np.broadcast_arrays(*ends)) for pick in (np.fmin, np.fmax))
        if (is_free := store.has_no_answer(value, bound)) is not None:
            least = np.where(is_free, float(fmt.lowest), least)
            most = np.where(is_free, float(fmt.largest), most)
        right, low, high = (
            np.reshape(encode(v, fmt), observed.shape) for v in (ends[0], least, most)
        )
    return Answer(right, low, high, observed, problem.working, ties)


def _in_buffer(answer: Answer, destination: Destination) -> Answer:
    def written(values: np.ndarray) -> np.ndarray:
        buffer = destination.before.flatten()
        destination._view(buffer)[...] = values
        return buffer

    right, low, high = map(written, (answer.right, answer.low, answer.high))
    return Answer(right, low, high, destination.after.reshape(-1), answer.working)


def python_reproducer(case: Case, kernel: Kernel | None = None) -> str:
    """Return a file for pytest or plain Python, which runs `kernel` if it can be called or copied.

    Raises InputError if the case has too many distinct values to write out.
    """
    check, answers, inputs = _contents(case, MOST_PACKED)
    entries = "\n".join(f"{quoted(name)}: {python_tensor(x)}," for name, x in inputs.items())
    data = [f"INPUTS = {{\n{indented(entries)}\n}}"]
    if case.destination is not None:
        view = case.destination
        data += [f"BEFORE = {python_tensor(view.before.reshape(-1))}"]
        data += [f"SHAPE, STRIDES, OFFSET = {view.shape}, {view.strides}, {view.offset}"]
    for prefix, answer in answers.items():
        data += ["", *_python_answer(case, prefix, answer)]
    helpers = [_TENSOR, _UNPACKED] if any("unpacked(" in line for line in data) else [_TENSOR]
    before = "\n\n\n".join([*helpers, "\n".join(data), _ASSERT_BETWEEN])
    test = "test_" + re.sub(r"\W+", "_", case.op, flags=re.ASCII).strip("_")
    defined = re.findall(r"(?<=^def )\w+|(?<![^ \n])[A-Z_][A-Z_\d]*(?=,| =)", before, re.MULTILINE)
    runner = runner_for(case, kernel, answers, {test, *defined})
    checks = f"def {test}():\n{indented(_checks(check, answers, runner.name))}"
    main = f'if __name__ == "__main__":\n    {test}()\n    print("passed")'
    code = "\n\n\n".join([before, *runner.code, checks, main])
    imports = ["import numpy as np"]
    imports += [f"import {name}" for name in ("ml_dtypes", "base64", "zlib") if f"{name}." in code]
    header = [_ENCODING, *comment("#", f"{case!r}")]
    if (listing := case._program.listing) is not None:
        source = textwrap.dedent(listing.text).splitlines()[:_MOST_QUOTED]
        header += ["#", "# The reference:", *(f"#     {printable(s)}".rstrip() for s in source)]
    return "\n".join([*header, "", _import_block(imports + runner.imports), "", "", code, ""])


def cpp_reproducer(case: Case) -> str:
    """Return the same values as C++17 initialisers."""
    _, answers, inputs = _contents(case, MOST_LISTED)
    lines = [*comment("//", f"{case!r}"), "", "#include <cstdint>", "#include <vector>", ""]
    named = zip(_distinct_names(inputs), inputs.values(), strict=True)
    lines += [cpp_vector(f"input_{name}", tensor) for name, tensor in named]
    if (view := case.destination) is not None:
        where = f"shape {view.shape}, strides {view.strides} and offset {view.offset}"
        lines += ["", f"// The output is a view of this buffer, with {where}."]
        lines += [cpp_vector("before", view.before.reshape(-1))]
    for prefix, answer in answers.items():
        name = prefix.lower() or "output_"
        lines += ["", cpp_vector(f"{name}right", answer.right)]
        if not answer.is_exact:
            lines += ["// A correct kernel stays between these two."]
            lines += [cpp_vector(f"{name}low", answer.low), cpp_vector(f"{name}high", answer.high)]
        lines += [f"// {_source_of_output(case)}", cpp_vector(f"{name}observed", answer.observed)]
    return "\n".join(lines) + "\n"


def _python_answer(case: Case, prefix: str, answer: Answer) -> Iterator[str]:
    yield f"{prefix}RIGHT = {python_tensor(answer.right)}"
    if answer.is_exact:
        yield f"{prefix}LOW = {prefix}HIGH = {prefix}RIGHT"
    else:
        yield f"# A correct kernel that works in {answer.working} stays between these."
        yield f"{prefix}LOW = {python_tensor(answer.low)}"
        yield f"{prefix}HIGH = {python_tensor(answer.high)}"
    if answer.ties is not None:
        yield f"{prefix}TIES = {answer.ties}  # for each row, the indices that are equally right"
    yield f"# {_source_of_output(case)}"
    yield f"{prefix}OBSERVED = {python_tensor(answer.observed)}"


def _source_of_output(case: Case) -> str:
    if case._is_modelled:
        return "What a model of the kernel gave. The kernel itself has not run on this input."
    return "What the kernel gave."


def _checks(check: Check, answers: dict[str, Answer], kernel: str) -> str:
    case = check.case
    names = ["actual", "indices"][: 1 + (INDICES in case._outputs and case.destination is None)]
    results = [*_paths(case.actual, "actual"), *names[1:]]
    lines = [f"{', '.join(names)} = {kernel}(**INPUTS)"]
    for result, (prefix, answer) in zip(results, answers.items(), strict=True):
        if answer.ties is None:
            lines += [f"assert_between({result}, {prefix}RIGHT, {prefix}LOW, {prefix}HIGH)"]
        else:
            chosen = f"as_array({result}).flat"
            lines += [f"for index, right in zip({chosen}, {prefix}TIES, strict=True):"]
            lines += ["    assert index in right, f'got {index} for one of {right}'"]
    for result, (name, tensor) in zip(results, case._outputs.items(), strict=False):
        if why := check._wrong_types.get(name):
            dtype = f'str({result}.dtype).removeprefix("torch.")'
            lines += [f"assert {dtype} != {quoted(tensor.dtype.name)}, {quoted(why)}"]
    if check.passed or (check._unpromoted and not check.outside):
        result, seen = results[0], f"{next(iter(answers))}OBSERVED"
        lines += ["# The fault stays inside those limits, and is known by its exact bits."]
        lines += [f"bits = as_array({result}).astype({seen}.dtype).tobytes()"]
        lines += [f'assert bits != {seen}.tobytes(), "got the faulty bits again"']
    return "\n".join(lines)


def _paths(tree: Any, start: str) -> Iterator[str]:
    """Yield an expression for each tensor in nested tuples and dicts."""
    if isinstance(tree, Mapping | tuple):
        for key, item in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from _paths(item, f"{start}[{quoted(key)}]")
    elif tree is not None:
        yield start


def _import_block(lines: list[str]) -> str:
    """Return the imports, the standard library's first."""
    groups: dict[bool, list[str]] = {True: [], False: []}
    for line in sorted(set(lines), key=lambda line: (line.startswith("from"), line)):
        groups[re.split(r"[ .]", line)[1] in sys.stdlib_module_names].append(line)
    return "\n\n".join("\n".join(group) for group in groups.values() if group)
