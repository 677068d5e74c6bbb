import itertools

import ml_dtypes
import numpy as np
import pytest

import numtoolkit as nt

from_miopen = nt.Case.from_miopen
OPS = ("sum", "prod", "min", "max", "absmax", "mean", "norm1", "norm2")


def driver_stream(count, state=12345678):
    values = []
    for _ in range(count):
        state = (1103515245 * state + 12345) % 2**31
        values.append(state / 2**31)
    return np.array(values)


def test_inputs_are_the_drivers_in_each_type():
    stream = driver_stream(70_000).reshape(7, -1)  # more than one of the generator's blocks
    single = stream.astype("f4")
    assert single.flat[:2].tolist() == np.float32([0.54832107, 0.27358764]).tolist()
    for suffix, wanted in (("fp64", stream), ("", single), ("fp16", single.astype("f2"))):
        x = from_miopen(f"MIOpenDriver reduce{suffix} -D 7,10000 -R 1").inputs["x"]
        assert (x.dtype, x.tobytes()) == (wanted.dtype, wanted.tobytes())


def test_the_seed_can_be_set_before_the_command():
    case = from_miopen("MIOPEN_DEBUG_DRIVER_PRNG_SEED=7 ./MIOpenDriver reducefp64 -D 5 -R 0")
    assert case.inputs["x"].tolist() == driver_stream(5, 7).tolist()


@pytest.mark.parametrize("suffix", ["", "fp16", "fp64"])
def test_every_reduction_line_parses(suffix):
    for code, rank, nan, indices in itertools.product(range(8), range(1, 5), (0, 1), (0, 1)):
        axes = ",".join(map(str, range(rank)))
        line = (
            f"bin/MIOpenDriver reduce{suffix} -D 4,3,6,5 -R {axes} -O {code} -N {nan} -I {indices}"
        )
        case = from_miopen(line)
        assert (case.op, case.params["axis"], case.note) == (OPS[code], (*range(rank),), line)
        assert case.params.get("nan") == (["skip", "propagate"][nan] if 2 <= code <= 4 else None)


@pytest.mark.parametrize(
    "line",
    [
        "reduce --DimLengths 4,6 --DimsToReduce=1 --ReduceOp 5 --alpha 0.1 --beta -2 --CompType 6",
        "MIOpen(HIP): Command [Log] MIOpenDriver reduce -D 4,6 \\\n -R 1 -O 5 -A .1 -B -2 -C 6",
        "$ '/my rocm/MIOpenDriver' reduce -D '4,6' -R 1 -O 5 -A 0.1 -B -2 -C 6 -t 1 2>&1 | tee x",
    ],
)
def test_long_flags_logs_and_shell_syntax(line):
    case = from_miopen(line)
    alpha = float(np.float32(0.1))
    assert case.params == {"axis": (1,), "alpha": alpha, "beta": -2, "accumulate": "float64"}
    mean = driver_stream(24).astype("f4").astype(float).reshape(4, 6).mean(1)
    assert np.allclose(nt.reference(case).ravel(), alpha * mean - 2 * float(np.float32(0.2)), 1e-12)


def write_dumps(folder, **arrays):
    for name, array in arrays.items():
        array.tofile(folder / f"dump_{name}.bin")


def test_dumps_of_a_maximum_with_indices(tmp_path):
    x = np.random.default_rng(0).permutation(60).astype("f2").reshape(3, 4, 5)
    rows = x.transpose(1, 0, 2).reshape(4, 15)
    line = "MIOpenDriver reducefp16 -D 3,4,5 -R 0,2 -O 3 -I 1 -A 2 -B 3 -o 1"
    best, where = rows.max(1), rows.argmax(1).astype("i4")
    write_dumps(tmp_path, **{"in": x}, out=best, outhost=best.astype("f4"), out_indices=where)
    case = from_miopen(line, tmp_path)
    assert case.expected.dtype == np.float32
    assert nt.check(case).passed
    write_dumps(tmp_path, out_indices=(where + 1) % 15)
    assert not nt.check(from_miopen(line, tmp_path)).passed
    with pytest.raises(nt.InputError, match=r"dump_in\.bin.*120 bytes"):
        from_miopen(line.replace("fp16", ""), tmp_path)


def test_input_from_a_file(tmp_path):
    np.arange(6, dtype="f4").tofile(tmp_path / "my data")
    case = from_miopen(f"reduce -D 2,3 -R 1 -d '{tmp_path}/my data'")
    assert nt.reference(case).tolist() == [3, 12]


def test_softmax_lines():
    stream = driver_stream(360).astype("f4").reshape(3, 2, 3, 4, 5)
    size = "-n 2 -c 3 --in_h 4 -W 5"
    forward = from_miopen(f"MIOpenDriver softmax {size}")
    assert (forward.op, forward.params) == ("softmax", {"axis": 1})
    assert np.array_equal(forward.inputs["x"], stream[0])
    backward = from_miopen(f"MIOpenDriver softmaxfp16 {size} -F 2 -a 2 -m 0")
    assert (backward.op, backward.params) == ("log_softmax_grad", {"axis": (1, 2, 3)})
    dy = np.float16(0.001) * (stream[1].astype("f2") - np.float16(0.5))
    assert backward.inputs["dy"].tobytes() == dy.tobytes()
    y = (stream[2] * np.float32(np.float16(1.2))).astype("f2") - np.float16(0.6)
    assert backward.inputs["y"].tobytes() == y.tobytes()
    blended = from_miopen(f"softmaxfp16 {size} -B 1")
    assert np.array_equal(blended.inputs["prior"], y)
    assert not from_miopen(f"softmaxfp16 {size} -B 1 -F 1").inputs["prior"].any()


def test_lines_as_the_log_prints_them():
    assert from_miopen("MIOpenDriver reducefp -D 4,3 -R 0").inputs["x"].dtype == np.float32
    case = from_miopen("MIOpenDriver softmaxbfp16 -n 2 -c 3 -H 4 -W 5 -F 1 --layout NHWC")
    in_memory = driver_stream(120).astype("f4").astype(ml_dtypes.bfloat16).reshape(2, 4, 5, 3)
    assert np.array_equal(case.inputs["x"], np.einsum("nhwc->nchw", in_memory))
    assert case.params == {"axis": 1}
    assert "limit of 0.4 " in nt.investigate(case).audit.rule


@pytest.mark.parametrize(
    ("line", "mention"),
    [
        ("MIOpenDriver conv -n 1", "'conv'"),
        ("", "no command"),
        ("reduce -Q 1", "'-Q'"),
        ("reduce -D", "-D has no value"),
        ("reduce -D 4,x", "4,x"),
        ("reduce -D 4,0", "4,0"),
        ("reduce -D 4,3 -R 2", "0 to 1"),
        ("reduce -D 4,3 -R 0,0", "once"),
        ("reduce -D 1,1,1,1,1,1,1", "6"),
        ("reduce -O 8", "7 .norm2"),
        ("reduce -D 2 -R 0 -A nan", "alpha"),
        ("reduce -D 99999,99999,99999", "limit"),
        ("reduce -d absent.bin", "absent.bin"),
        ("softmax -m 2", "channel"),
        ("softmax -L CHWN", "NHWC"),
        ("MIOpenDriver reduce\nMIOpenDriver softmax", "one at a time"),
    ],
)
def test_bad_lines_are_refused(line, mention):
    with pytest.raises(nt.InputError, match=mention):
        from_miopen(line)
