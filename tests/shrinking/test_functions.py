"""Bisecting a function: against a live kernel, from a dump, and from a file with no code."""

import numpy as np
import pytest
from support import tiled
from support.tiled import TILE, normal

import numtoolkit as nt

QKV = normal(q=(2, 4, 36, 4), k=(2, 2, 36, 4), v=(2, 2, 36, 4))


def shapes(case):
    return {name: tensor.shape for name, tensor in case.inputs.items()}


def test_attention_shrinks_to_one_head_and_one_key_past_a_tile():
    seen = []

    def kernel(q, k, v):
        seen.append((q.shape, k.shape, v.shape))
        return tiled.flash_without_tail(q, k, v)

    small = nt.bisect(nt.Case(tiled.attention, QKV), kernel)
    assert shapes(small.case) == dict.fromkeys("qkv", (1, 1, TILE + 1, 4))
    assert small.cause == nt.investigate(small.case).cause == "dropped_elements"
    assert small.nearest_passing.description == (
        "fails at length 17 of axis 2 of q, k and v, passes at 16"
    )
    assert small.calls == len(seen)
    assert all(k == v and q[2:] == k[2:] and q[1] % k[1] == 0 for q, k, v in seen)
    (survivor,) = small.survivors
    assert QKV[survivor.input][survivor.original_index] == survivor.original_value


def test_the_small_case_is_not_one_that_another_cause_explains_better():
    case = nt.Case(lambda a, b: (a * b).sum(-1), normal(a=(8, 4), b=(8, 4)))
    small = nt.bisect(case, lambda a, b: (a + b).sum(-1))
    assert small.cause == nt.investigate(small.case).cause == "wrong_step"
    assert small.case.inputs["a"].size <= 4


def test_a_report_holds_the_bisection_and_its_reproducer(tmp_path):
    x = normal(x=(4, 20))["x"]
    finding = nt.investigate(nt.Case(lambda x: x.sum(-1), {"x": x}, x[:, :TILE].sum(-1)))
    finding.save(tmp_path / "report.md")
    text = (tmp_path / "report.md").read_text()
    assert "Shrunk against a model" in " ".join(text.split())
    assert "def test_lambda():" in text


@pytest.mark.parametrize("is_live", [False, True])
@pytest.mark.parametrize(
    ("op", "function", "shape", "axis"),
    [
        ("sum", lambda x: x.sum(), (5, 3, 7), None),
        ("mean", lambda x: x.mean(1), (6, 100), 1),
    ],
)
def test_a_function_shrinks_as_far_as_its_built_in_op(op, function, shape, axis, is_live):
    def kernel(x):
        rows = x.reshape(-1) if axis is None else x
        total = rows[..., : tiled.whole_tiles(rows.shape[-1])].sum(-1)
        return total / rows.shape[-1] if op == "mean" else total

    inputs = normal(x=shape)
    cases = (
        nt.Case(op, inputs, kernel(**inputs), axis=axis),
        nt.Case(function, inputs, kernel(**inputs)),
    )
    ours, theirs = (nt.bisect(case, kernel if is_live else None) for case in cases)
    assert (shapes(ours.case), ours.method) == (shapes(theirs.case), theirs.method)
    assert theirs.method == ("kernel" if is_live else "model")
    assert theirs.case.inputs["x"].size <= TILE + 1


def test_a_model_is_not_carried_past_a_number_that_depends_on_the_length():
    x = normal(x=(6, 100))["x"]
    case = nt.Case(lambda x: x.sum(1) / (x.shape[1] + 1), {"x": x}, x[:, :96].sum(1) / 101)
    assert shapes(nt.bisect(case).case) == {"x": (1, 100)}


def test_a_backward_pass_is_cut_with_its_grad_output():
    inputs = normal(x=(40, 6), weight=(6,), grad_output=(40, 6))
    case = nt.Case(nt.backward(tiled.rms_norm), inputs)
    small = nt.bisect(case, tiled.rms_norm_gradients_without_last_rows, calls=20)
    assert small.cause == "dropped_elements"
    assert len(small.case.inputs["x"]) == len(small.case.inputs["grad_output"]) == TILE + 1
    assert "The gradient of weight[" in repr(small)


def test_targets_stay_in_range():
    inputs = normal(logits=(6, 50)) | {"target": np.arange(44, 50)}
    small = nt.bisect(
        nt.Case(tiled.cross_entropy, inputs), tiled.cross_entropy_without_tail, calls=25
    )
    assert (small.case.inputs["logits"].shape[1], small.kernel_errors) == (TILE + 1, 0)


def test_lengths_that_mask_stay_within_the_axis():
    def masked_sum(x, lengths):
        return np.where(np.arange(x.shape[1]) < lengths[:, None], x, 0).sum(1)

    def kernel(x, lengths):
        assert 1 <= lengths.min() <= lengths.max() <= x.shape[1]
        return masked_sum(x[:, : tiled.whole_tiles(x.shape[1])], lengths)

    inputs = normal(x=(8, 40)) | {"lengths": np.array([40, 39, 3, 40, 38, 40, 37, 40])}
    small = nt.bisect(nt.Case(masked_sum, inputs), kernel, calls=25)
    assert (small.case.inputs["x"].shape[1], small.kernel_errors) == (TILE + 1, 0)


def test_a_length_that_the_function_refuses_never_reaches_the_kernel():
    def total(x):
        assert x.shape[1] % 4 == 0
        return x.sum(1)

    def kernel(x):
        assert x.shape[1] % 4 == 0
        return x[:, : tiled.whole_tiles(x.shape[1])].sum(1)

    small = nt.bisect(nt.Case(total, normal(x=(8, 40))), kernel, calls=25)
    assert (small.case.inputs["x"].shape[1], small.kernel_errors) == (TILE + 4, 0)


def test_the_gradient_of_a_convolution_is_cut_to_its_output():
    torch = pytest.importorskip("torch")

    def convolve(x, weight):
        return torch.nn.functional.conv1d(x, weight)

    def kernel(x, weight, grad_output):
        flowing = grad_output.clone()
        flowing[..., tiled.whole_tiles(flowing.shape[-1]) :] = 0
        return {"weight": torch.nn.grad.conv1d_weight(x, weight.shape, flowing)}

    inputs = normal(x=(2, 3, 44), weight=(4, 3, 3), grad_output=(2, 4, 42))
    case = nt.Case(
        nt.backward(nt.function(convolve, "torch")), inputs, {"weight": inputs["weight"]}
    )
    small = nt.bisect(case, nt.kernels.from_torch(kernel), calls=40)
    found = shapes(small.case)
    assert found["grad_output"][2] == TILE + 1 == found["x"][2] - found["weight"][2] + 1
    assert small.steps[-1].elements == sum(t.size for t in small.case.inputs.values())


@pytest.mark.parametrize("is_loaded", [False, True])
def test_a_dump_is_cut_to_the_head_that_fails(tmp_path, is_loaded):
    inputs = normal(q=(2, 4, 3, 4), k=(2, 2, 3, 4), v=(2, 2, 3, 4))
    actual = tiled.flash(**inputs)
    actual[1, 3] += 1
    case = nt.Case(tiled.attention, inputs, actual)
    if is_loaded:
        case.save(tmp_path / "case.safetensors")
        case = nt.Case.load(tmp_path / "case.safetensors")
    small = nt.bisect(case, calls=1)
    assert small.method == "rows"
    assert np.array_equal(small.case.actual, actual[1:, 3:])
    assert np.array_equal(small.case.inputs["k"], inputs["k"][1:, 1:])
    assert nt.check(small.case._replace(actual=tiled.flash(**small.case.inputs)))
    assert ("not its code" in " ".join(repr(small).split())) == is_loaded


def test_a_causal_dump_loses_the_rows_after_the_first_that_fails():
    inputs = normal(**dict.fromkeys("qkv", (1, 1, 20, 4)))
    actual = tiled.flash_without_tail(**inputs, causal=True)
    small = nt.bisect(nt.Case(tiled.attention, inputs, actual, causal=True), calls=12)
    assert np.array_equal(small.case.actual, actual[:, :, : TILE + 1])


@pytest.mark.parametrize("is_loaded", [False, True])
def test_a_dump_keeps_a_batch_whose_length_is_in_its_gradient(tmp_path, is_loaded):
    inputs = normal(x=(8, 8)) | {"grad_output": np.float32(1)}
    wrong = 2 * inputs["x"] / 64 + np.float32(np.eye(8))
    case = nt.Case(nt.backward(lambda x: (x * x).mean()), inputs, {"x": wrong})
    if is_loaded:
        case.save(tmp_path / "case.safetensors")
        case = nt.Case.load(tmp_path / "case.safetensors")
    assert shapes(nt.bisect(case).case)["x"] == (8, 8)


def test_a_loaded_case_shrinks_against_a_kernel_along_independent_axes(tmp_path):
    nt.Case(tiled.attention, QKV).save(tmp_path / "case.safetensors")
    case = nt.Case.load(tmp_path / "case.safetensors")
    small = nt.bisect(case, tiled.flash_without_tail, calls=5)
    assert shapes(small.case) == dict.fromkeys("qkv", (1, 1, 36, 4))
    small.case.save(tmp_path / "small.safetensors")
    again = nt.Case.load(tmp_path / "small.safetensors")
    assert not nt.check(again)
    assert nt.check(again._replace(actual=tiled.flash(**again.inputs)))
