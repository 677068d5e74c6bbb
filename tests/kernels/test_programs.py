"""External programs, the reproducers, and the command line."""

import runpy
import shutil
import subprocess
import sys
import time

import ml_dtypes
import numpy as np
import pytest
from support.bisectable import sum_skipping_the_partial_tile, uniform

import numtoolkit as nt
from numtoolkit._cli import main

ROW_SUM = r"""
#include <stdio.h>
#include <stdlib.h>
int main(int argc, char **argv) {
    long rows = atol(argv[1]), length = atol(argv[2]), read = length;
#ifdef FAULTY
    if (length > 64) read = length / 64 * 64;
#endif
    if (length == 3) abort();
    FILE *in = fopen(argv[3], "rb"), *out = fopen(argv[4], "wb");
    float *row = malloc(length * sizeof *row);
    while (rows-- && fread(row, sizeof *row, length, in)) {
        float total = 0;
        for (long i = 0; i < read; i++) total += row[i];
        fwrite(&total, sizeof total, 1, out);
    }
    return fclose(out);
}
"""
ARGUMENTS = ["{rows}", "{length}", "{x}", "{output}"]


def compile_to(program, source, *flags, compiler="cc", language="c"):
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    command = [compiler, *flags, "-x", language, "-", "-o", program]
    subprocess.run(command, input=source, text=True, check=True)
    return program


def script(code, *arguments, **options):
    return nt.kernels.from_program([sys.executable, "-ISc", code, *arguments], **options)


def load_reproducer(small, folder):
    (folder / "test_small.py").write_text(small.reproducer())
    return runpy.run_path(str(folder / "test_small.py"))


@pytest.fixture
def case():
    return nt.Case("sum", {"x": uniform((12, 300))}, axis=-1)


def test_a_c_program_is_bisected_and_its_reproducer_passes_once_it_is_fixed(case, tmp_path):
    program = compile_to(tmp_path / "row {sum}; 'x'", ROW_SUM, "-DFAULTY")
    small = nt.bisect(case, nt.kernels.from_program([program, *ARGUMENTS]))
    assert small.case.inputs["x"].shape == (1, 65)
    assert small.calls <= 1000
    assert small.kernel_errors > 0
    assert "crashed" in repr(small)

    (tmp_path / "test_small.py").write_text(small.reproducer())
    assert "numtoolkit" not in small.reproducer()
    run = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "test_small.py"]
    alone = {"cwd": tmp_path, "capture_output": True, "text": True}
    alone["env"] = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    assert "AssertionError: got [0.] for [1.]" in subprocess.run(run, **alone).stdout
    compile_to(program, ROW_SUM)
    assert "1 passed" in subprocess.run(run, **alone).stdout


def test_placeholders_reach_the_program_as_single_arguments():
    asked = ["{op}", "{axis}", "{x.shape}", "-n={x.shape[-1]}", "{x.size}", "{x.dtype}", "{rows}"]
    asked += ["{length}", "{output.shape}", "{to}", "{alpha}", "{clamp}", "{{a b}} $HOME"]
    kernel = script("import sys; sys.exit('|'.join(sys.argv[2:]))", "{output}", *asked)
    case = nt.Case("sum", {"x": uniform((2, 3, 4), ml_dtypes.bfloat16)}, axis=(0, -1), alpha=0.5)
    with pytest.raises(nt.InputError, match="status 1") as refusal:
        nt.bisect(case, kernel)
    filled = "sum|0,2|2,3,4|-n=4|24|bfloat16|3|8|3|bfloat16|0.5|0|{a b} $HOME"
    assert str(refusal.value).endswith(filled)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("pass", r"wrote no file at \{output\}"),
        ("import sys; open(sys.argv[1], 'w').write('abc')", "wrote 3 bytes .* takes 48"),
        ("import sys; sys.exit('no device')", "exited with status 1: no device"),
    ],
)
def test_a_failing_program_is_reported_in_its_own_words(case, code, message):
    with pytest.raises(nt.InputError, match=message):
        nt.bisect(case, script(code, "{output}"))


def test_a_time_out_ends_the_program_and_what_it_started(case, tmp_path):
    late = tmp_path / "late"
    command = ["sh", "-c", '(sleep 0.6; touch "$0") & wait', late, "{output}"]
    with pytest.raises(nt.InputError, match=r"timed out after 0\.1 s"):
        nt.bisect(case, nt.kernels.from_program(command, timeout=0.1))
    time.sleep(0.8)
    assert not late.exists()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("cp {x} {output}", "list of arguments"),
        (["./no-such-kernel", "{output}"], "no such program"),
        (["cp", "{x}"], r"no \{output\} placeholder"),
        (["cp", "{x", "{output}"], "Cannot read the placeholders"),
        (["cp", "{x:>9}", "{output}"], "has a format"),
        (["cp", "{x.shap}", "{output}"], "Did you mean 'x.shape'"),
        (["cp", "{x.__class__}", "{output}"], "Unknown placeholder"),
    ],
)
def test_bad_commands(case, command, message):
    with pytest.raises(nt.InputError, match=message):
        nt.bisect(case, nt.kernels.from_program(command))


def test_a_program_may_be_called_directly_and_give_indices():
    code = """if True:
        import array, sys
        x = array.array('f', open(sys.argv[1], 'rb').read())
        open(sys.argv[2], 'wb').write(array.array('f', [max(x)]))
        open(sys.argv[3], 'wb').write(array.array('i', [x.index(max(x))]))
    """
    kernel = script(code, "{x}", "{output}", "{indices}")
    assert kernel(op="max", x=np.float32([1, 5, 2])) == (5, 1)


def test_a_program_writes_into_a_strided_buffer_and_is_reproduced_there(tmp_path):
    code = """if True:
        import sys
        values, offset, step = open(sys.argv[1], 'rb').read(), *map(int, sys.argv[3:])
        with open(sys.argv[2], 'r+b') as buffer:
            for place, value in enumerate([*values, 0]):
                buffer.seek(offset + place * step)
                buffer.write(bytes([value]))
    """
    kernel = script(code, "{x}", "{output}", "{output.offset}", "{output.strides}")
    buffer = np.full(40, 9, np.int8)
    view = nt.Destination(buffer, buffer, (4,), (3,), 5)
    small = nt.bisect(nt.Case("cast", {"x": np.int8([1, 2, 3, 4])}, destination=view), kernel)
    assert small.cause == "stray_write"
    with pytest.raises(AssertionError, match=r"got \[0\] for \[9\], at \[8\]"):
        load_reproducer(small, tmp_path)["test_cast"]()


def test_a_reproducer_imports_a_function_that_can_be_imported(case, tmp_path):
    reproducer = load_reproducer(nt.bisect(case, sum_skipping_the_partial_tile), tmp_path)
    assert reproducer["under_test"] is sum_skipping_the_partial_tile
    with pytest.raises(AssertionError, match="got"):
        reproducer["test_sum"]()


DTYPES = [np.float64, np.float32, np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, np.int8]


def broken_copy(dtype):
    """A row that no model explains, so that the reproducer must carry all of it."""
    x = (uniform((1, 40), np.float64) * 100).astype(dtype)
    actual = np.sort(x.astype(np.float64))[:, 20].astype(dtype)
    actual[0] += 1
    return nt.bisect(nt.Case("max", {"x": x}, actual, axis=-1), seconds=0)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_reproducer_holds_the_exact_bits_and_accepts_a_correct_kernel(dtype, tmp_path):
    small = broken_copy(dtype)
    reproducer = load_reproducer(small, tmp_path)
    assert reproducer["INPUTS"]["x"].tobytes() == small.case.inputs["x"].tobytes()
    assert reproducer["OBSERVED"].tobytes() == small.case.actual.tobytes()
    assert ("import ml_dtypes" in small.reproducer()) == (dtype.__module__ == "ml_dtypes")
    with pytest.raises(AssertionError):
        reproducer["test_max"]()
    reproducer["test_max"].__globals__["kernel"] = lambda x: x.max(-1)
    reproducer["test_max"]()


def test_a_reproducer_accepts_any_of_the_ties_where_the_case_does(tmp_path):
    case = nt.Case("argmax", {"x": np.float32([[3, 1, 3]])}, np.int64([1]), axis=-1, ties="any")
    test = load_reproducer(nt.bisect(case, seconds=0), tmp_path)["test_argmax"]
    with pytest.raises(AssertionError):
        test()
    for index in (0, 2):
        test.__globals__["kernel"] = lambda x, index=index: [index]
        test()


def test_the_cpp_initialisers_compile_to_the_same_bits(case, tmp_path):
    smalls = [*map(broken_copy, DTYPES), nt.bisect(case, sum_skipping_the_partial_tile)]
    source = "#include <cstdint>\n#include <cstdio>\n#include <vector>\n"
    source += "#define PUT(v) fwrite(v.data(), sizeof v[0], v.size(), stdout);\n"
    for number, small in enumerate(smalls):
        source += f"namespace n{number} {{\n{small.reproducer(language='cpp')}}}\n"
    puts = (f"PUT(n{n}::input_x) PUT(n{n}::output_observed)" for n in range(len(smalls)))
    source += f"int main() {{ {' '.join(puts)} }}"
    flags = ("-std=c++17", "-Wall", "-Werror")
    program = compile_to(tmp_path / "bits", source, *flags, compiler="c++", language="c++")
    wanted = b"".join(s.case.inputs["x"].tobytes() + s.case.actual.tobytes() for s in smalls)
    assert subprocess.run([program], capture_output=True, check=True).stdout == wanted


def test_a_case_too_long_to_write_out_is_refused():
    x = uniform((1, 20_000))
    small = nt.bisect(nt.Case("cast", {"x": x}, 2 * x), seconds=0)
    with pytest.raises(nt.InputError, match=r"20,000 values.*case\.save"):
        small.reproducer(language="cpp")
    with pytest.raises(nt.InputError, match="Unknown language"):
        small.reproducer(language="c")


def test_the_command_line_takes_a_program_and_writes_both_reproducers(case, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    compile_to(tmp_path / "row_sum", ROW_SUM, "-DFAULTY")
    case.save("case.safetensors")
    command = ["bisect", "case.safetensors", "--command", " ".join(["./row_sum", *ARGUMENTS])]
    files = ["--out", "small.safetensors", "--reproducer", "test_a.py", "--reproducer", "a.h"]
    assert main(command + files) == 0
    assert nt.Case.load("small.safetensors").inputs["x"].shape == (1, 65)
    assert "std::vector<float> input_x" in (tmp_path / "a.h").read_text()
    with pytest.raises(AssertionError):
        runpy.run_path("test_a.py")["test_sum"]()


def test_the_command_line_takes_a_function_or_nothing(case, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "first_block.py").write_text("def row_sum(x):\n    return x[:, :32].sum(-1)\n")
    case.save("case.safetensors")
    command = ["bisect", "case.safetensors", "--kernel", "first_block.py:row_sum"]
    assert main([*command, "--out", "small.safetensors", "--reproducer", "test_a.py"]) == 0
    assert "Fails at length 33, passes at 32." in capsys.readouterr().out
    with pytest.raises(AssertionError):
        runpy.run_path("test_a.py")["test_sum"]()
    assert main(["bisect", "small.safetensors", "--out", "smaller.safetensors"]) == 0
    assert nt.Case.load("smaller.safetensors").inputs["x"].size <= 33


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--out small", "does not fail"),
        ("--out case.safetensors", "would replace the original"),
        ("--out missing/small", "folder that exists"),
        ("--out small --reproducer a.txt", "must end in"),
        ("--out small --kernel numpy", "two parts"),
        ("--out small --kernel numpy:summ", "has no 'summ'"),
        ("--out small --kernel numpy:pi", "not callable"),
        ("--out small --command './a", "Cannot split"),
    ],
)
def test_the_command_line_refuses(case, tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    case.save("case.safetensors")
    assert main(["bisect", "case.safetensors", *arguments.split()]) == 2
    assert message in capsys.readouterr().err
