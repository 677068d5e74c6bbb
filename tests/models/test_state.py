"""`locate` leaves a model that changes itself as it was, and does not blame it for that."""

import copy
import random
import tempfile
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import numtoolkit as nt

torch = pytest.importorskip("torch")
nn = torch.nn
checkpoint = pytest.importorskip("torch.utils.checkpoint").checkpoint


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Of(nn.Module):
    def __init__(self, code, **attributes):
        super().__init__()
        self.code = code
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.code(self, x)


def locate(model, x=None, **options):
    x = torch.randn(16, 8) if x is None else x
    return nt.locate(model, (x,), progress=False, seconds=0.2, **options)


def names(located):
    return [(culprit.name, culprit.about) for culprit in located.culprits]


HOLDERS = {
    "plain": (lambda x: x, lambda held: held),
    "buffer": (nn.Buffer, lambda held: held),
    "parameter": (lambda x: nn.Parameter(x, False), lambda held: held),
    "nested": (lambda x: {"layers": [(x,)]}, lambda held: held["layers"][0][0]),
    "object": (lambda x: SimpleNamespace(keys=x), lambda held: held.keys),
}


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize("backward", [False, True])
def test_a_cache_is_restored_and_each_call_is_judged_on_what_it_found(holder, backward):
    hold, take = HOLDERS[holder]
    cache = torch.ones(16, 8)
    inner = Of(lambda self, x: take(self.held).add_(x) * 2, held=hold(cache))
    model = nn.Sequential(nn.Linear(8, 8), inner, nn.Tanh(), inner)
    located = locate(model, backward=backward)
    assert names(located) == []
    assert backward or not located.unjudged
    held = take(inner.held)
    assert (held.data_ptr(), held.requires_grad) == (cache.data_ptr(), False)
    assert cache.eq(1).all()


def test_a_fault_in_the_second_call_of_a_module_with_state_is_found():
    def counting(step):
        def code(self, x):
            self.calls += step
            self.seen.append(x)
            return sum(self.seen) * (self.calls - step + 1)

        inner = Of(code, calls=0, seen=[])
        return nn.Sequential(inner, nn.Tanh(), inner)

    assert names(locate(counting(1), reference=counting(1))) == []
    assert names(locate(counting(2), reference=counting(1))) == [("0", "output")]


@pytest.mark.parametrize("write", ["clamp", "roll", "replace"])
def test_a_weight_that_its_parent_changes(write):
    def code(self, x):
        weight = self.linear.weight
        if type(weight) is nn.Parameter or type(weight) is torch.Tensor:
            if write == "replace":
                weight.data = weight.data * 2
            else:
                data = weight.data
                data.copy_(data.clamp(-0.1, 0.1) if write == "clamp" else data.roll(1, 0))
        return self.linear(x)

    model = Of(code, linear=nn.Linear(8, 8))
    before = model.linear.weight.data_ptr(), model.linear.weight.tolist()
    assert names(locate(model)) == []
    assert (model.linear.weight.data_ptr(), model.linear.weight.tolist()) == before


def test_a_parent_that_reads_what_a_child_left_is_unjudged():
    def routing(self, x):
        self.loss = x.square().mean()
        return x.tanh()

    inner = nn.Sequential(nn.Linear(8, 8), Of(routing, loss=0.0))
    model = Of(lambda self, x: self.inner(x) + self.inner[1].loss, inner=inner)
    located = locate(model, backward=True)
    assert (names(located), inner[1].loss) == ([], 0.0)
    assert "inner.1().loss" in located.unjudged[""]

    table = nn.Embedding(10, 8, max_norm=1.0)
    tied = Of(lambda self, x: self.table(x) @ self.table.weight.T, table=table)
    before = table.weight.tolist()
    located = locate(tied, torch.tensor([1, 2]))
    assert (names(located), list(located.unjudged), table.weight.tolist()) == ([], [""], before)


@pytest.mark.parametrize("change", [lambda skips: skips.append(2 * skips[0]), list.pop])
def test_a_parent_whose_child_resizes_a_list_is_unjudged(change):
    def code(self, x):
        skips = [x, x.sin()]
        return self.child(skips) + skips[-1]

    located = locate(Of(code, child=Of(lambda self, skips: (change(skips), skips[0].cos())[1])))
    assert (names(located), list(located.unjudged)) == ([], [""])


@pytest.mark.parametrize("error", [None, ZeroDivisionError, KeyboardInterrupt])
def test_everything_else_is_restored_however_the_run_ends(error):
    outside = torch.ones(8, requires_grad=True)

    def code(self, x):
        self.eval(), self.recent.append(x), self.names.add("new"), self.counts.__iadd__(1)
        random.random(), np.random.rand(), self.numbers.random()
        torch.rand(1), torch.rand(1, generator=self.generator)
        self.frozen.requires_grad = True
        y = self.linear(x.mul_(2)) * outside * self.scale
        if error:
            raise error
        return y

    model = Of(code, linear=nn.Linear(8, 8), recent=deque([1], 1), names={"old"})
    model.scale, model.counts = torch.ones(8, requires_grad=True), np.zeros(2)
    model.frozen = torch.ones(8)
    model.generator, model.numbers = torch.Generator(), np.random.default_rng(0)
    model.linear.weight.grad, x = torch.ones(8, 8), torch.randn(16, 8)

    def state():
        tensors = [x, outside, model.scale, model.frozen, *model.parameters()]
        return (
            [(t.tolist(), t.requires_grad, repr(t.grad)) for t in tensors],
            [model.training, list(model.recent), set(model.names), model.counts.tolist()],
            [random.getstate(), repr(np.random.get_state()), model.numbers.bit_generator.state],
            [torch.get_rng_state().tolist(), model.generator.get_state().tolist()],
        )

    before = state()
    if error is ZeroDivisionError:
        with pytest.raises(error):
            locate(model, x, backward=True)
    else:
        assert locate(model, x, backward=True).interrupted == bool(error)
    assert state() == before


class Doubled(torch.autograd.Function):
    """It doubles in place, and its gradient forgets to."""

    @staticmethod
    def forward(context, x):
        context.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(context, gradient):
        return gradient


def test_gradients_when_a_child_changes_its_argument():
    def parent(change):
        torch.manual_seed(0)
        child = Of(lambda self, x: change(x).sum())
        code = lambda self, x: self.child(y := self.linear(x)) + y  # noqa: E731
        return Of(code, linear=nn.Linear(8, 8), child=child)

    reference = parent(lambda x: x.mul_(2))
    for healthy in (reference, parent(torch.relu_)):
        located = locate(healthy, backward=True)
        assert (names(located), located.unjudged) == ([], {})
    located = locate(parent(Doubled.apply), reference=reference, backward=True)
    assert names(located) == [("child", "gradient")]


@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize("calls", [1, 2])
def test_checkpointing_does_not_change_the_shares(is_reentrant, calls):
    def shares(run):
        def code(self, x):
            x = self.first(x)
            for _ in range(calls):
                x = run(self.block, x)
            return x

        torch.manual_seed(0)
        block = nn.Sequential(nn.Linear(8, 8), nn.Tanh())
        reference = Of(code, first=nn.Linear(8, 8), block=block)
        model, x = copy.deepcopy(reference).bfloat16(), torch.randn(16, 8).bfloat16()
        return locate(model, x, reference=reference).shares

    found = shares(lambda block, x: checkpoint(block, x, use_reentrant=is_reentrant))
    assert found == pytest.approx(shares(lambda block, x: block(x)), abs=1e-4)


def test_threads_may_share_a_model():
    model = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 8))
    before = [(dict(vars(m)), dict(m._parameters)) for m in model.modules()]
    with ThreadPoolExecutor(3) as pool:
        assert [names(one) for one in pool.map(locate, [model] * 3)] == [[]] * 3
    assert [(vars(m), m._parameters) for m in model.modules()] == before


def test_no_room_for_the_run_is_said(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    with pytest.raises(nt.InputError, match="TMPDIR"):
        locate(nn.Linear(8, 8))
