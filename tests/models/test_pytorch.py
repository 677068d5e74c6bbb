"""Faults planted in small PyTorch models are found where they are, and nowhere else."""

import copy
import json
import math

import pytest

import numtoolkit as nt

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional
BF16, F16 = torch.bfloat16, torch.float16


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(32) + 0.5)

    def forward(self, x):
        return (
            x * (x.square().float().mean(-1, keepdim=True) + 1e-6).rsqrt().to(x.dtype) * self.weight
        )


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = Norm(), nn.Linear(32, 48), nn.Linear(48, 32)
        self.act, self.gain = nn.ReLU(inplace=True), 0.5

    def forward(self, x):
        hidden = self.up(self.norm(x))
        self.act(hidden)
        out = self.down(hidden * self.gain)
        out += x
        return out


def pair(dtype=BF16):
    torch.manual_seed(0)
    reference = nn.Sequential(Block(), Block(), nn.Linear(32, 32)).eval()
    return copy.deepcopy(reference).to(dtype), reference, (torch.randn(2, 9, 32).to(dtype),)


def opaque(module, kernel):
    """As with Triton, tracing cannot see in."""
    module.forward = lambda x: torch.from_numpy(kernel(x).detach().float().numpy()).to(x.dtype)


def names(located):
    return [culprit.name for culprit in located.culprits]


@pytest.mark.parametrize("dtype", [BF16, F16, torch.float32])
@pytest.mark.parametrize("has_reference", [True, False])
def test_a_healthy_model_has_no_culprit(dtype, has_reference):
    model, reference, inputs = pair(dtype)
    located = nt.locate(model, inputs, reference=reference if has_reference else None)
    assert (located.culprits, located.unjudged, located.notes) == ((), {}, ())
    assert located.shares.keys() == dict(model.named_modules()).keys()
    if dtype != torch.float32:
        truth = reference if has_reference else copy.deepcopy(model).float()
        with torch.no_grad():
            meant = truth(inputs[0].float())
            error = (model(*inputs) - meant).norm() / meant.norm()
        assert located.error == pytest.approx(float(error), rel=1e-3)
        assert sum(located.shares.values()) == pytest.approx(1, abs=0.05)


def test_each_fault_is_blamed_on_its_own_module_in_the_order_of_the_run(tmp_path):
    model, reference, inputs = pair()
    up = model[1].up
    opaque(up, lambda x: F.linear(x[..., :24], up.weight[:, :24], up.bias))
    model[0].gain = 0.55
    model[2].register_forward_hook(lambda module, args, out: out * 1.1)
    located = nt.locate(model, inputs, reference=reference, seconds=2)
    assert names(located) == ["0", "1.up", "2"]
    assert located.culprits[0].finding.cause == "wrong_scale"
    assert located.culprits[0].finding.step.text == "hidden * self.gain"
    located.culprits[1].case.save(tmp_path / "up.safetensors")
    assert not nt.check(nt.Case.load(tmp_path / "up.safetensors"))


def test_a_module_without_a_counterpart_is_part_of_its_parent():
    model, reference, inputs = pair()
    block = model[1]
    block.fused = nn.Sequential(block.up, nn.ReLU())
    del block.up
    block.forward = lambda x: block.down(block.fused(block.norm(x)) * 0.5) + x
    assert names(nt.locate(model, inputs, reference=reference)) == []
    block.fused[1] = nn.SiLU()
    assert names(nt.locate(model, inputs, reference=reference, seconds=0)) == ["1"]


def test_a_module_that_is_called_twice_is_judged_twice():
    act, calls = nn.Tanh(), iter([1.0, 1.1])
    reference = nn.Sequential(act, act)
    model = copy.deepcopy(reference)
    opaque(model[0], lambda x: x.tanh() * next(calls))
    x = torch.linspace(-2, 2, 64)
    (culprit,) = nt.locate(model, (x,), reference=reference, seconds=0).culprits
    assert culprit.name == "0"
    assert (culprit.case.inputs["input"] == x.tanh().numpy()).all()


def test_weights_that_differ_are_culprits_unless_the_kernel_wants_them_so():
    model, reference, inputs = pair()
    last = model[2]
    last.weight.data = last.weight.data.t().contiguous()
    (culprit,) = nt.locate(model, inputs, reference=reference).culprits
    assert (culprit.name, culprit.about, culprit.finding.cause) == ("2", "weight", "wrong_layout")
    opaque(last, lambda x: F.linear(x, last.weight.t(), last.bias))
    located = nt.locate(model, inputs, reference=reference)
    assert not located.culprits
    assert "`2.weight` differs" in located.notes[0]


def test_a_weight_that_is_not_used_is_only_noted():
    model, reference, inputs = pair()
    model[0].spare, reference[0].spare = nn.Linear(2, 2, False), nn.Linear(2, 2, False)
    located = nt.locate(model, inputs, reference=reference)
    assert not located.culprits
    assert "`0.spare.weight`" in located.notes[0]


def test_a_kernel_cannot_be_its_own_reference():
    model, _, inputs = pair()
    opaque(model[1].act, torch.relu_)
    located = nt.locate(model, inputs)
    assert "1.act" in located.unjudged
    assert "1.act" in repr(located)


def test_a_square_that_overflows_is_found_without_a_reference():
    model, _, inputs = pair(F16)
    model[0].down.bias.data[3] = 400
    (culprit,) = nt.locate(model, inputs).culprits
    assert (culprit.name, culprit.finding.cause) == ("1.norm", "intermediate_overflow")


def test_an_output_that_overflows_is_blamed_and_what_it_wrecks_is_not():
    model, _, inputs = pair(F16)
    model[0].up.weight.data *= 3000
    model[0].down.weight.data *= 3000
    located = nt.locate(model, inputs, seconds=1)
    assert [(c.name, c.finding.cause) for c in located.culprits] == [
        ("0.down", "intermediate_overflow")
    ]
    assert "NaN or infinity" in located.unjudged["1.up"]
    assert (located.error, located.shares["0.down"]) == (math.inf, 1)


def test_a_nan_that_the_code_itself_makes_is_traced_to_its_module():
    model = nn.Sequential(nn.Tanh(), nn.Identity(), nn.Linear(4, 4))
    model[1].forward = torch.log
    located = nt.locate(model, (torch.linspace(-1, 1, 4),))
    assert (located.culprits, [*located.unjudged]) == ((), ["1"])
    assert "makes a NaN" in located.unjudged["1"]


def test_shares_say_what_mending_a_module_would_leave():
    model, reference, inputs = pair()
    norm = model[1].norm
    opaque(norm, lambda x: Norm.forward(norm, x) * 1.5)
    located = nt.locate(model, inputs, reference=reference, seconds=0)
    assert located.shares["1.norm"] == pytest.approx(1, abs=0.1)
    del norm.forward
    mended = nt.locate(model, inputs, reference=reference).error
    assert mended < located.error / 5
    assert located.remaining["1.norm"] == pytest.approx(mended, rel=0.3)


def test_the_models_and_inputs_are_left_as_they_were():
    model = nn.Sequential(nn.ReLU(inplace=True), nn.Conv1d(3, 4, 3), nn.BatchNorm1d(4))
    reference, x = copy.deepcopy(model), torch.randn(2, 3, 8)

    def state():
        modules = [*model.modules(), *reference.modules()]
        tensors = [x, *model.state_dict().values(), *reference.state_dict().values()]
        return [[*vars(m)] for m in modules], [(t.data_ptr(), t.tolist()) for t in tensors]

    before = state()
    assert names(nt.locate(model, (x,), reference=reference)) == []
    assert state() == before


def test_an_interrupt_gives_what_was_found():
    model, reference, inputs = pair()
    model[0].gain = 0.6

    def interrupt(module, args):
        if type(args[0]) is not torch.Tensor:  # it is being traced
            raise KeyboardInterrupt

    reference[2].register_forward_pre_hook(interrupt)
    located = nt.locate(model, inputs, reference=reference)
    assert (located.interrupted, names(located)) == (True, ["0"])
    assert type(reference[2].weight) is nn.Parameter


def test_a_batch_norm_may_fold_its_mean_into_its_bias():
    norm = nn.BatchNorm2d(3).eval()
    norm.running_mean += 30.3
    norm.running_var *= 1.7
    assert not nt.locate(norm, (30.3 + torch.randn(4, 3, 8, 8),)).culprits


def test_a_convolution_may_start_its_sum_from_the_bias():
    torch.manual_seed(0)
    convolution = nn.Conv2d(3, 64, 14, 14)
    convolution.weight.data *= 1e-3
    assert not nt.locate(convolution, (torch.randn(1, 3, 112, 112),)).culprits


def test_autocast_declares_its_roundings():
    _, model, (x,) = pair()
    with torch.autocast("cpu", BF16):
        located = nt.locate(model, (x.float(),))
    assert (located.culprits, located.unjudged) == ((), {})
    assert located.error > 1e-4


def test_a_sample_of_a_large_part_finds_one_wrong_element(monkeypatch):
    monkeypatch.setattr("numtoolkit._models.judging._JUDGED_WHOLE", 0)
    monkeypatch.setattr("numtoolkit._models.judging._RUN", 8)
    model, reference, inputs = pair()
    stray = torch.zeros(2, 9, 48, dtype=BF16)
    stray[1, 3, 20] = 0.3
    model[1].up.register_forward_hook(lambda module, args, out: out + stray)
    located = nt.locate(model, inputs, reference=reference, seconds=0)
    assert names(located) == ["1.up"]
    assert "on a sample" in repr(located)


def test_the_result_shows_and_saves_names_as_text(tmp_path):
    reference = nn.Sequential()
    reference.add_module("<b>", nn.Tanh())
    model = copy.deepcopy(reference)
    opaque(model[0], torch.sigmoid)
    located = nt.locate(model, (torch.randn(40),), reference=reference, seconds=1)
    located.save(tmp_path / "model.html")
    located.save(tmp_path / "model.json")
    page = (tmp_path / "model.html").read_text()
    for shown in (page, located._repr_html_(), located.culprits[0]._repr_html_()):
        assert "&lt;b&gt;" in shown
        assert located.culprits[0].finding.cause in shown
    assert page.count('"#culprit-1"') == page.count('id="culprit-1"') == 1
    assert json.loads((tmp_path / "model.json").read_text())["culprits"][0]["name"] == "<b>"
    with pytest.raises(nt.InputError, match=r"End it in \.html"):
        located.save(tmp_path / "model.txt")


class Squashed(torch.autograd.Function):
    """tanh, with the gradient of a sigmoid."""

    @staticmethod
    def forward(context, x):
        context.save_for_backward(y := x.tanh())
        return y

    @staticmethod
    def backward(context, gradient):
        (y,) = context.saved_tensors
        return gradient * y * (1 - y)


@pytest.mark.parametrize("dtype", [BF16, torch.float32])
def test_gradients_are_judged_module_by_module(dtype):
    model, reference, inputs = pair(dtype)
    model.insert(1, nn.Tanh()), reference.insert(1, nn.Tanh())
    located = nt.locate(model, inputs, reference=reference, backward=True)
    assert (located.culprits, located.unjudged) == ((), {})
    model[1].forward = Squashed.apply
    last = model[3]
    last.forward = lambda x: F.linear(x, last.weight, last.bias.detach())
    assert not nt.locate(model, inputs, reference=reference).culprits
    located = nt.locate(model, inputs, reference=reference, backward=True, seconds=0)
    assert [(c.name, c.about) for c in located.culprits] == [("3", "gradient"), ("1", "gradient")]
    assert located.culprits[0].finding.output == "bias"
    assert all(weight.grad is None for weight in (*model.parameters(), *reference.parameters()))


def test_bad_input_is_refused():
    model, _, inputs = pair()
    with pytest.raises(nt.InputError, match=r"such as \(x,\)"):
        nt.locate(model, inputs[0])
    with pytest.raises(nt.InputError, match="the same tensors"):
        nt.locate(model, inputs, reference=nn.Linear(32, 5))
    with pytest.raises(nt.InputError, match="`reference` is a"):
        nt.locate(model, inputs, reference=torch.relu)
