"""The pytest file and the C++ initialisers."""

import inspect
import textwrap
from collections.abc import Iterator
from typing import Any

import numpy as np

from numtoolkit._case.case import Case
from numtoolkit._case.live import Kernel, settings_for
from numtoolkit._engine.tensors import native
from numtoolkit._measure.check import check_case
from numtoolkit._reproducer.answers import Answer, answers_of
from numtoolkit._reproducer.literals import (
    cpp_vector,
    python_dtype,
    python_tensor,
    refuse_long,
)
from numtoolkit.kernels._program import Program

_TENSOR = '''\
def tensor(dtype, shape, bits, at=None):
    """From exact bit patterns, repeated to fill the shape, with exceptions by flat index."""
    patterns = np.resize(np.array(bits, f"u{np.dtype(dtype).itemsize}"), shape)
    for index, pattern in (at or {}).items():
        patterns.flat[index] = pattern
    return patterns.view(dtype)'''

_ASSERT_BETWEEN = """\
def assert_between(actual, right, low, high):
    actual = np.asarray(actual).reshape(right.shape)
    with np.errstate(invalid="ignore"):
        good = ((low <= actual) & (actual <= high)) | (np.isnan(actual) & np.isnan(right))
    assert good.all(), f"got {actual[~good]} for {right[~good]}, at {np.flatnonzero(~good)}\""""


def python_reproducer(case: Case, kernel: Kernel | None = None) -> str:
    """A pytest file. It runs `kernel` if that is a program, or a function that can be imported.

    Raises InputError if the case has too many distinct values to write out.
    """
    answers, inputs = _contents(case)
    imports, runner = _runner(case, kernel, answers)
    data = [f"INPUTS = {{\n{_indented(_entries(inputs))}\n}}"]
    if case.destination is not None:
        view = case.destination
        data += [f"BEFORE = {python_tensor(view.before.reshape(-1))}"]
        data += [f"SHAPE, STRIDES, OFFSET = {view.shape}, {view.strides}, {view.offset}"]
    for prefix, answer in answers.items():
        data += ["", *_python_answer(case, prefix, answer)]
    body = [_TENSOR, "\n".join(data), runner, _ASSERT_BETWEEN, _test(case, answers)]
    code = "\n\n\n".join(body)
    libraries = ["import ml_dtypes"] * ("ml_dtypes." in code) + ["import numpy as np"]
    standard = "import subprocess\nimport tempfile\n\n" if isinstance(kernel, Program) else ""
    header = "\n".join(_comment("#", f"{case!r}"))
    return f"{header}\n\n{standard}" + "\n".join([*libraries, *imports]) + f"\n\n\n{code}\n"


def cpp_reproducer(case: Case) -> str:
    """The same values as C++17 initialisers."""
    answers, inputs = _contents(case)
    lines = [*_comment("//", f"{case!r}"), "", "#include <cstdint>", "#include <vector>", ""]
    lines += [cpp_vector(f"input_{name}", tensor) for name, tensor in inputs.items()]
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


def _contents(case: Case) -> tuple[dict[str, Answer], dict[str, np.ndarray]]:
    """The answers by the prefix of their names, and the inputs."""
    refuse_long(list(case.inputs.values()))
    answers = dict(zip(("", "INDICES_"), answers_of(case), strict=False))
    refuse_long([tensor for a in answers.values() for tensor in (a.right, a.observed)])
    return answers, {name: native(tensor) for name, tensor in case.inputs.items()}


def _entries(inputs: dict[str, np.ndarray]) -> str:
    return "\n".join(f'"{name}": {python_tensor(tensor)},' for name, tensor in inputs.items())


def _python_answer(case: Case, prefix: str, answer: Answer) -> Iterator[str]:
    yield f"{prefix}RIGHT = {python_tensor(answer.right)}"
    if answer.is_exact:
        yield f"{prefix}LOW = {prefix}HIGH = {prefix}RIGHT"
    else:
        yield f"# A correct kernel that works in {case._plan.problem.working} stays between these."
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


def _test(case: Case, answers: dict[str, Answer]) -> str:
    results = ["actual", "indices"][: len(answers)]
    lines = [f"{', '.join(results)} = kernel(**INPUTS)"]
    for result, (prefix, answer) in zip(results, answers.items(), strict=True):
        if answer.ties is None:
            lines += [f"assert_between({result}, {prefix}RIGHT, {prefix}LOW, {prefix}HIGH)"]
        else:
            lines += [f"for index, right in zip(np.ravel({result}), {prefix}TIES, strict=True):"]
            lines += ["    assert index in right"]
    if check_case(case).passed:
        lines += ["# The fault stays inside those limits, and is known by its exact bits."]
        lines += ["assert np.asarray(actual).tobytes() != OBSERVED.tobytes()"]
    return f"def test_{case.op}():\n" + _indented("\n".join(lines))


def _runner(case: Case, kernel: Kernel | None, answers: dict[str, Answer]) -> tuple[list[str], str]:
    """The imports, and the function `kernel`."""
    if isinstance(kernel, Program):
        return [], _program_runner(case, kernel, answers)
    if kernel is not None and case.destination is None and (home := _home_of(kernel)):
        settings = [f"{n}={_literal(value)}" for n, value in settings_for(kernel, case).items()]
        source = f"\nfrom {home} import {kernel.__name__} as under_test"
        call = f"under_test({', '.join(['**inputs', *settings])})"
        return [source], f"def kernel(**inputs):\n    return {call}"
    advice = "Replace this with a call of the kernel."
    if case.destination is not None:
        advice += " Let it write into a copy of BEFORE, and return that whole."
    observed = ", ".join(f"{prefix}OBSERVED" for prefix in answers)
    return [], f"def kernel({', '.join(case.inputs)}):\n    # {advice}\n    return {observed}"


def _home_of(kernel: Kernel) -> str | None:
    """The module that another program could import the kernel from."""
    module = inspect.getmodule(kernel)
    if not inspect.isfunction(kernel) or getattr(module, kernel.__name__, None) is not kernel:
        return None
    name = kernel.__module__.removeprefix("_numtoolkit_ops_")  # a file named on the command line
    is_name = name != "__main__" and all(part.isidentifier() for part in name.split("."))
    return name if is_name else None


def _program_runner(case: Case, program: Program, answers: dict[str, Answer]) -> str:
    command = program._command(case, settings_for(program, case), case.destination)
    files = zip(("output", "indices"), answers, strict=False)
    reads = [
        f'np.fromfile(f"{{folder}}/{name}.bin", {prefix}RIGHT.dtype)' for name, prefix in files
    ]
    lines = [
        "for name, values in inputs.items():",
        '    values.tofile(f"{folder}/{name}.bin")',
        *['BEFORE.tofile(f"{folder}/output.bin")'] * (case.destination is not None),
        "arguments = [argument.format(folder=folder) for argument in COMMAND]",
        f"subprocess.run(arguments, check=True, timeout={program._timeout:g})",
        f"return {', '.join(reads)}",
    ]
    return (
        f"COMMAND = {command!r}\n\n\ndef kernel(**inputs):\n"
        "    with tempfile.TemporaryDirectory() as folder:\n"
    ) + _indented(_indented("\n".join(lines)))


def _literal(value: Any) -> str:
    return f"np.dtype({python_dtype(value)})" if isinstance(value, np.dtype) else repr(value)


def _comment(marker: str, text: str) -> list[str]:
    return [f"{marker} {line}" for line in textwrap.wrap(text, 96)]


def _indented(text: str) -> str:
    return textwrap.indent(text, "    ")
