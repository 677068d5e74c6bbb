"""Names stay text in a reproducer, and folders stay out of it."""

import ast
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import numtoolkit as nt
from numtoolkit._reproducer.scripts import cpp_reproducer, python_reproducer

X = np.ones((2, 2), np.float32)
PIECES = ["coding:", "unicode_escape ", "\\n", "\n", "\r", "\0", "'", '"', "RAN()", "#", "²", "\\"]
NAMES = st.lists(st.sampled_from(PIECES), min_size=1, max_size=5).map("".join)


def takes_anything(**arguments):
    return {name: 0 * value for name, value in arguments.items()}


@pytest.mark.parametrize("kernel", [None, takes_anything])
@settings(derandomize=True, database=None, deadline=None, max_examples=25)
@given(NAMES)
@example("pos_encoding")
@example("coding:unicode_escape \\nRAN()#")
@example("a=RAN(), b")
@example("OBSERVED")
@example("µ")
@example("\udcff")
def test_a_name_is_never_code(kernel, name):
    def reference(**arguments):
        return {name: 2 * arguments[name]}

    reference.__name__ = name
    case = nt.Case(reference, {name: X}, {name: X.copy()}, note=name, **{f"{name}_": 1})
    tree = ast.parse(python_reproducer(case, kernel).encode())
    assert "RAN" not in {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    scope = {"__name__": "reproducer"}
    exec(compile(tree, "reproducer.py", "exec"), scope)
    (test,) = (value for key, value in scope.items() if key.startswith("test_"))
    with pytest.raises(AssertionError, match=r"got \[[01]\. .* for \[2\. "):
        test()
    code = re.sub("//.*[^\\\\]\n", "\n", cpp_reproducer(case))
    assert code.isascii()
    assert "RAN(" not in code


def test_cpp_inputs_have_different_names():
    case = nt.Case(lambda **a: a["a.b"] + a["a_b"], {"a.b": X, "a_b": X}, X.copy())
    assert len(set(re.findall(r"input_\w+", cpp_reproducer(case)))) == 2


def test_a_program_is_named_without_its_folder(tmp_path):
    (script := tmp_path / "zeros.py").write_text(
        "import sys; open(sys.argv[1], 'wb').write(bytes(8))"
    )
    kernel = nt.kernels.from_program([sys.executable, "-IS", script, "{output}"])
    text = python_reproducer(nt.Case("sum", {"x": X}, 0 * X[0], axis=1), kernel)
    assert str(tmp_path) not in text
    assert sys.executable not in text
    (tmp_path / "test_sum.py").write_text(text)
    with pytest.raises(AssertionError, match=r"got \[0\. 0\.\]"):
        runpy.run_path(str(tmp_path / "test_sum.py"))["test_sum"]()


def test_a_kernel_that_holds_a_path_is_not_copied():
    library = str(Path(__file__).with_suffix(".so"))

    def kernel(x):
        return x.sum(1) * len(library)

    text = python_reproducer(nt.Case("sum", {"x": X}, kernel(X), axis=1), kernel)
    assert library not in text
    assert "an absolute path" in " ".join(text.replace("#", "").split())
