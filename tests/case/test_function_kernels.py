"""Live kernels, references and copies of cases whose op is a function."""

import numpy as np
import pytest

import numtoolkit as nt
from numtoolkit._case.live import with_output_of

torch = pytest.importorskip("torch")


def split(x, weight, bias, *, scale=2.0):
    y = x * weight * scale
    return {"y": y if bias is None else y + bias, "stats": (y.sum(-1), y.argmax(-1))}


def split_kernel(x, weight, scale):
    y = x * weight * np.float32(scale)
    return {"y": y, "stats": (y.sum(-1), y.argmax(-1))}


def inputs(rows=3):
    x = torch.randn(rows, 8, generator=torch.Generator().manual_seed(0))
    return {"x": x, "weight": x[0].exp(), "bias": None}


def test_a_kernel_gets_arrays_and_defaults_and_returns_the_same_structure():
    case = with_output_of(split_kernel, nt.Case(split, inputs()))
    assert [t.shape for t in (case.actual["y"], *case.actual["stats"])] == [(3, 8), (3,), (3,)]
    assert nt.check(case)
    assert not nt.check(with_output_of(lambda x, weight: split_kernel(x, weight, 2.1), case))


def test_an_output_that_the_case_leaves_out_stays_out():
    case = nt.Case(split, inputs(), {"y": None, "stats": (torch.zeros(3), None)})
    actual = with_output_of(split_kernel, case).actual
    assert (actual["y"], actual["stats"][0].shape, actual["stats"][1]) == (None, (3,), None)


@pytest.mark.parametrize(
    ("output", "words"),
    [(None, "no tensor"), (np.ones(3), "matches no output"), ({"y": [1.0]}, "is a float")],
)
def test_a_kernel_of_another_structure_is_refused(output, words):
    with pytest.raises(nt.InputError, match=words):
        with_output_of(lambda x, weight: output, nt.Case(split, inputs()))


def test_a_backward_kernel_gets_the_gradients_in_the_structure_of_the_outputs():
    def kernel(x, weight, grad_output):
        return {"x": grad_output["stats"][0][:, None] * weight * 2, "weight": weight * 0}

    given = inputs() | {"grad_output": {"stats": (torch.arange(3.0), None)}}
    case = with_output_of(kernel, nt.Case(nt.backward(split), given, {"x": torch.zeros(3, 8)}))
    assert nt.check(case)
    assert case.actual["weight"] is None


def test_the_reference_is_float64_and_a_run_is_it_rounded_once():
    given = {name: t if t is None else t.half() for name, t in inputs().items()}
    case = nt.Case(split, given, scale=1.5)
    y = given["x"].double().numpy() * given["weight"].double().numpy() * 1.5
    reference, run = nt.reference(case), nt.run(case)
    np.testing.assert_array_equal(reference["y"], y, strict=True)
    np.testing.assert_array_equal(reference["stats"][1], y.argmax(-1), strict=True)
    np.testing.assert_array_equal(run["y"], y.astype(np.float16), strict=True)
    assert nt.check(case)
    with pytest.raises(nt.InputError, match="with casts"):
        nt.run(case, accumulator="float16")


def test_a_copy_is_traced_again_only_if_it_must_be():
    calls = []

    def scaled(x, weight, bias):
        calls.append(x.shape)
        return x * weight

    case = nt.Case(scaled, inputs())
    case._replace(inputs={name: tensor + 1 for name, tensor in case.inputs.items()})
    smaller = case._replace(inputs=case.inputs | {"x": case.inputs["x"][:2]})
    assert calls == [(3, 8), (2, 8)]
    assert nt.reference(smaller).shape == (2, 8)


def test_a_function_that_branches_on_values_is_traced_for_each():
    case = nt.Case(lambda x: x + 1 if x.sum() > 0 else x * 3, {"x": torch.ones(2)})
    assert nt.reference(case._replace(inputs={"x": -np.ones(2, np.float32)})).tolist() == [-3, -3]


def test_an_adapter_uploads_the_gradient_of_each_output():
    def kernel(x, weight, grad_output):
        return {"x": grad_output["y"].mul(weight * 2)}

    given = inputs() | {"grad_output": {"y": torch.ones(3, 8)}}
    adapted = nt.kernels.from_torch(kernel, device="cpu")
    assert nt.investigate(nt.Case(nt.backward(split), given), adapted).verdict == "rounding"


@pytest.mark.filterwarnings("ignore:Pasted text")
def test_digits_that_printing_lost_are_not_held_against_a_function():
    def printed(tensor):
        return nt.load(np.array2string(tensor, precision=3, floatmode="fixed"), dtype="float32")

    x = inputs()["x"].numpy()
    y = np.tanh(x).sum(1)
    for given, actual in ((printed(x), y), (x, printed(y))):
        case = nt.Case(lambda x: np.tanh(x).sum(1), {"x": given}, actual)
        assert nt.check(case)
        assert not nt.check(case._replace(inputs={"x": np.array(given)}, actual=np.array(actual)))
        assert not nt.check(case._replace(actual=y + np.float32(0.05)))
