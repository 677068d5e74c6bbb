"""The ready-made test matrices."""

import shutil
import subprocess
import tracemalloc
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from support.ordinary import ordinary_kernel

import numtoolkit as nt

MIOPEN = Path(__file__).parents[2] / "data" / "log_softmax_grad_miopen.safetensors"

DRAWS = r"""
#include <cmath>
#include <cstdio>
#include <random>
int main() {
    std::mt19937 engine(11939);
    std::uniform_real_distribution<float> values(-5, 5);
    for (int i = 0; i < 3 * 63 * 1032; i++) {
        float value = std::round(values(engine));
        fwrite(&value, sizeof value, 1, stdout);
    }
#ifndef __GLIBCXX__
    return 1;
#endif
}
"""


def test_onnxruntimes_inputs_are_those_of_the_captured_test():
    suite = nt.suites.onnxruntime_softmax_gradients()
    case = suite["LogSoftmaxGrad_LargeTensor_LastAxis_Float16_NoPowerOfTwo axis=2"]
    for name, captured in nt.Case.load(MIOPEN).inputs.items():
        assert case.inputs[name].tobytes() == captured.tobytes()
    assert case.tolerance == (1e-3, 1e-3)
    assert len({name.split()[0] for name in suite.matching("float16").names}) == 8


def test_onnxruntimes_older_ops_fold_the_tensor_at_the_axis():
    suite = nt.suites.onnxruntime_softmax_gradients().matching("SmallTensor_AllAxis")
    assert [c.params["axis"] for c in suite.matching("SoftmaxGrad")] == [(0, 1, 2), (1, 2), 0, 1]
    assert nt.sweep(suite, ordinary_kernel).passed


def test_composable_kernels_inputs_are_those_of_the_cpp_library(tmp_path):
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    compiler = ["g++", "-ffp-contract=off", "-x", "c++", "-", "-o", tmp_path / "draws"]
    subprocess.run(compiler, input=DRAWS, text=True, check=True)
    drawn = subprocess.run([tmp_path / "draws"], capture_output=True)
    if drawn.returncode:
        pytest.skip("needs libstdc++")
    case = nt.suites.composable_kernel_softmax().matching("ReduceOddLengths", "float32")[0]
    assert case.inputs["x"].tobytes() == case.inputs["prior"].tobytes() == drawn.stdout


def test_composable_kernels_softmax_passes_a_correct_kernel_in_each_type():
    def kernel(x, prior, axis, alpha, beta):
        softmax = ordinary_kernel("softmax", axis, np.float32, x=x)
        return (alpha * softmax + beta * prior.astype(np.float32)).astype(x.dtype)

    suite = nt.suites.composable_kernel_softmax()
    # Rank 3 has 7 sets of axes and rank 4 has 11, on 3 shapes each, beside 4 of odd lengths.
    assert len(suite) == ((7 + 11) * 3 + 4) * 3 * 3
    chosen = suite.matching("shape=3x63x1032", "axis=1", "alpha=2 beta=2")
    assert len(chosen) == 3
    assert nt.sweep(chosen, kernel).passed


def test_miopens_reductions_are_listed_without_being_made():
    tracemalloc.start()
    try:
        suite = nt.suites.miopen_reductions()
        chosen = suite.matching("float16", "-R 0,1")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 10e6  # one float64 case is 35 MB
    assert len(suite) == 3 * 8 * 4
    ops = ["sum", "prod", "min", "max", "absmax", "mean", "norm1", "norm2"]
    assert [case.op for case in chosen] == ops
    assert chosen[0].inputs["x"].flat[0] == np.float16(0.54832107)
    assert nt.sweep(chosen, ordinary_kernel).passed


def cast_into(x, to, alpha, clamp, destination):
    values = np.float32(alpha) * x.astype(np.float32) if alpha != 1 else x.astype(np.float64)
    if clamp:
        top = np.iinfo(to).max if to.kind == "i" else ml_dtypes.finfo(to).max
        values = np.minimum(values, float(top))
    with np.errstate(all="ignore"):
        destination.view[...] = values


def test_a_correct_cast_passes_a_slice_through_miopens_matrix():
    suite = nt.suites.miopen_casts()
    assert len(suite) == 5 * 5 * 4 * 2
    assert len(nt.suites.miopen_casts(every_view=True)) == 37 * len(suite)
    # The source's offset of 7 is the coordinate of its last axis.
    assert suite.matching("int32 to int8")[0].inputs["x"][0, 0, 0] == 173 + 7 * 1049
    found = nt.sweep(suite[::7], cast_into)
    assert found.passed, found


def test_faults_of_a_strided_write_are_found():
    def ignoring_the_offset(x, destination):
        strides = [stride * x.itemsize for stride in destination.strides]
        np.lib.stride_tricks.as_strided(destination.buffer, x.shape, strides)[...] = x

    def rounding_rows_up(x, destination):
        destination.view[...] = x
        destination.buffer[destination.offset + x.shape[-1]] = 0

    cases = nt.suites.miopen_casts().matching("float32 to float32 alpha=1 clamp=False")
    assert nt.sweep(cases, ignoring_the_offset).rows[0].verdict == "wrong"
    assert nt.sweep(cases, rounding_rows_up).rows[0].cause == "stray_write"
    assert nt.sweep(cases, lambda x: x).passed
    assert nt.sweep(cases).passed
    unguarded = nt.Case("cast", {"x": cases[0].inputs["x"][0, 0]})
    assert nt.sweep([unguarded], rounding_rows_up).rows[0].cause == "stray_write"


def test_a_name_or_phrase_that_matches_nothing_is_refused():
    suite = nt.suites.miopen_casts()
    with pytest.raises(nt.InputError, match="Names look like"):
        suite.matching("float64")
    with pytest.raises(nt.InputError, match="No case is named"):
        suite["int8"]
    with pytest.raises(IndexError):
        suite[200]
