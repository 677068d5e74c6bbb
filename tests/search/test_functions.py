"""The cause inside a function, for kernels that were written apart from it."""

import inspect
import json

import ml_dtypes
import numpy as np
import pytest

import numtoolkit as nt

torch = pytest.importorskip("torch")
from support import planted_functions  # noqa: E402
from support.planted_functions import KERNELS, draw, run  # noqa: E402

FAULTS = [(name, fault) for name, (_, _, faults, _, _) in KERNELS.items() for fault in faults]


def case_of(name, fault, dtype=torch.bfloat16, seed=0, **keywords):
    reference, kernel, _, is_backward, shapes = KERNELS[name]
    inputs = draw(shapes, dtype, seed)
    op = nt.backward(reference) if is_backward else reference
    return nt.Case(op, inputs, run(kernel, inputs, dtype, fault), **keywords)


def spoilt(case, change):
    actual = case.actual.astype(np.float64)
    return nt.Case(case._function, case.inputs, change(actual).astype(case.actual.dtype))


@pytest.mark.parametrize("name", KERNELS)
def test_a_healthy_kernel_is_rounding(name):
    for seed, dtype in enumerate((torch.float32, torch.float16, torch.bfloat16)):
        found = nt.investigate(case_of(name, None, dtype, seed))
        assert (found.verdict, found.step) == ("rounding", None), found


@pytest.mark.parametrize(("name", "fault"), FAULTS)
def test_a_planted_fault_is_named(name, fault):
    found = nt.investigate(case_of(name, fault), seconds=300)
    assert found.cause == KERNELS[name][2][fault], found


def test_a_finding_gives_the_line_and_what_the_kernel_does_there():
    found = nt.investigate(case_of("flash", "one key too few"), seconds=300)
    source = inspect.getsource(planted_functions).splitlines()
    assert (found.step.text, found.step.file) == ("keys > queries", planted_functions.__file__)
    assert found.step.text in source[found.step.line - 1]
    assert "one element too few" in found.detail
    assert json.loads(json.dumps(found.to_dict()))["step"]["line"] == found.step.line


def test_the_outputs_that_are_right_are_named():
    found = nt.investigate(case_of("geglu_gradient", "no inner term"), seconds=300)
    assert found.output == "gate"
    assert "Wrong: the gradient of `gate`. Right: the gradient of `up`." in found.observations


def test_each_output_may_have_its_own_cause():
    def both(x, y):
        return (x * y).sum(1), torch.tanh(x) + y

    x, y = torch.randn(2, 40, 70, generator=torch.Generator().manual_seed(0))
    actual = (x * y)[:, :64].sum(1), torch.tanh(x)
    found = nt.investigate(nt.Case(both, {"x": x, "y": y}, actual), seconds=300)
    assert set(found.causes) == {"dropped_elements", "missing_step"}


NOISE = np.random.default_rng(0).standard_normal((2, 6, 40))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "change",
    [
        lambda out: out + 0.5 * NOISE,
        lambda out: out * (1 + 0.2 * NOISE[..., :1]),
        lambda out: out + 0.05 * out**2,
        lambda out: out + (NOISE.max() == NOISE),
        lambda out: out + 0.03 * NOISE * (np.arange(40) >= 36),
    ],
    ids=["noise", "a factor for each row", "a curve", "one element", "small noise in one tile"],
)
def test_an_unknown_fault_gets_no_name(change, dtype):
    case = spoilt(case_of("causal_convolution", None, dtype), change)
    assert nt.investigate(case, seconds=300).cause == "unexplained"


def test_a_known_fault_does_not_hide_another():
    stray = NOISE > 2.5
    case = spoilt(case_of("causal_convolution", "reversed"), lambda out: out + stray)
    found = nt.investigate(case, seconds=300)
    assert found.causes == ("wrong_layout", "unexplained")
    assert f"leaves {stray.sum()} elements unexplained" in found.evidence


def test_a_gross_fault_is_named_in_a_kernel_that_also_loses_digits():
    x, w = torch.randn(2, 40, 72, generator=torch.Generator().manual_seed(0))
    actual = x[:, :64].half().float() @ w[:, :64].half().float().T
    case = nt.Case(lambda x, w: x @ w.T, {"x": x, "w": w}, actual)
    assert nt.investigate(case, seconds=300).causes == ("dropped_elements", "narrow_intermediate")


def test_unexplained_says_where_the_errors_lie_and_what_they_depend_on():
    place = np.zeros(NOISE.shape, bool)
    place[1, :, 32:] = True
    case = spoilt(case_of("causal_convolution", None), lambda out: out + place * NOISE)
    notes = " ".join(nt.investigate(case, seconds=300).observations)
    for part in ("index 1 on axis 0", "32 to 39 on axis 2", "tile of 32", "x[1:2,:,29:40]"):
        assert part in notes
    assert "were tried, and none fits" in notes


def test_a_cause_can_be_allowed_and_no_other_with_it():
    allow = ["narrow_accumulator"]
    assert nt.check(case_of("split_product", "narrow total", allow=allow))
    assert not nt.check(case_of("split_product", "overlap", allow=allow))


def test_a_search_with_no_time_says_so():
    found = nt.investigate(case_of("flash", "scale"), seconds=0)
    assert (found.cause, found.timed_out) == ("unexplained", True)


def test_a_kernel_cannot_plead_a_wider_level_for_some_rows():
    random = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(n, 64, generator=random) for n in (16, 48, 48))
    q, k, v = (q / 8 + 1).bfloat16(), (2 * k - 900).bfloat16(), v.bfloat16()

    def attention(q, k, v):
        return (q.float() @ k.float().T / 8).softmax(-1) @ v.float()

    out = attention(q.double(), k, v).bfloat16()
    assert nt.check(nt.Case(attention, {"q": q, "k": k, "v": v}, out))
    out[11:] = 0
    assert not nt.check(nt.Case(attention, {"q": q, "k": k, "v": v}, out))


@pytest.mark.parametrize(("promote_every", "cause"), [(128, None), (None, "narrow_accumulator")])
def test_a_float8_product_in_a_function_is_replayed(promote_every, cause):
    random = np.random.default_rng(0)
    float8 = ml_dtypes.float8_e4m3fn
    a, b = (random.standard_normal(shape).astype(float8) for shape in ((24, 512), (512, 16)))
    scale = random.uniform(0.5, 1, (24, 1)).astype(np.float32)
    out = nt.emulate_matmul(a, b, gpu="H100", promote_every=promote_every) * scale
    case = nt.Case("scaled_matmul", {"a": a, "b": b, "a_scale": scale}, out)
    assert (nt.investigate(case).cause, nt.check(case).passed) == (cause, cause is None)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("factor", [2, -1, 1.0371, 1 / 300])
def test_a_factor_is_found_at_any_precision(factor, dtype):
    x = np.random.default_rng(0).standard_normal((16, 20)).astype(dtype)
    actual = (factor * np.exp(x.astype(np.float64)) * x).astype(dtype)
    found = nt.investigate(nt.Case(lambda x: np.exp(x) * x, {"x": x}, actual), seconds=300)
    assert found.cause == "wrong_scale", found


def test_a_square_that_overflows_in_float16_is_not_just_imprecise():
    def norm(x):
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-5)

    x = torch.randn(24, 64, generator=torch.Generator().manual_seed(0)).half()
    x[::5, 3] = 300
    found = nt.investigate(nt.Case(norm, {"x": x}, norm(x)), seconds=300)
    assert (found.verdict, found.cause) == ("wrong", "intermediate_overflow")


def test_two_scales_applied_as_one_factor_are_replayed():
    random = np.random.default_rng(0)
    a, b = (
        random.standard_normal((n, m)).astype(ml_dtypes.float8_e4m3fn)
        for n, m in ((16, 256), (256, 8))
    )
    scales = {"a_scale": np.float32([[0.37]]), "b_scale": np.float32([[1.91]])}
    out = nt.emulate_matmul(a, b, gpu="H100", promote_every=128) * np.prod([*scales.values()])
    found = nt.investigate(nt.Case("scaled_matmul", {"a": a, "b": b, **scales}, out))
    assert (found.verdict, found.replay) == ("rounding", 1)


@pytest.mark.parametrize(("shift", "is_added"), [(1, False), (-1, True), (-8, False)])
def test_a_mask_that_is_a_constant_can_be_off_too(shift, is_added):
    def weights(x, diagonal=8):
        seen = np.tri(12, 20, diagonal, dtype=bool)
        powers = np.exp(x + np.where(seen, 0, -np.inf) if is_added else np.where(seen, x, -np.inf))
        return powers / powers.sum(1, keepdims=True)

    x = np.random.default_rng(0).standard_normal((12, 20), np.float32)
    case = nt.Case(weights, {"x": x}, weights(x, 8 + shift).astype(np.float32))
    assert nt.investigate(case, seconds=300).cause == "wrong_mask"


def test_a_pasted_output_of_a_function_is_judged_with_a_note():
    x = np.float32([1, 2, 3])
    with pytest.warns(UserWarning, match="printed digits"):
        pasted = nt.load("[2.7183, 7.3891, 20.0855]", dtype="float32")
    found = nt.investigate(nt.Case(lambda x: np.exp(x), {"x": x}, pasted))
    assert found.verdict == "rounding"
    assert "printed digits" in found.observations[-1]


def test_a_misnamed_incoming_gradient_is_refused_by_its_right_name():
    x = np.float32([1, 2])
    with pytest.raises(nt.InputError, match="needs the input 'grad_output'"):
        nt.Case(nt.backward(lambda x: x * x), {"x": x, "grad": x}, {"x": 2 * x * x})


@pytest.mark.parametrize("seed", range(11, 16))
def test_a_narrow_scan_is_named_whichever_rows_are_studied(seed):
    x = np.random.default_rng(seed).normal(size=(16, 640)).astype(ml_dtypes.bfloat16)
    actual, carry = x.copy(), 0
    for tile in np.split(actual, 5, axis=1):
        tile[:, 0] += carry
        for step in (1, 2, 4, 8, 16, 32, 64):
            tile[:, step:] = tile[:, step:] + tile[:, :-step]
        carry = tile[:, -1]
    case = nt.Case(lambda x: x.astype(np.float32).cumsum(-1), {"x": x}, actual)
    assert nt.investigate(case, seconds=120).cause == "narrow_accumulator"
