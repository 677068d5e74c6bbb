"""Random programs of mixed types, views and writes give what PyTorch itself gives."""

import math

import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

import numtoolkit as nt

FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
INTEGERS = [torch.int32, torch.int8, torch.uint8, torch.int16, torch.int64, torch.bool]
SIDE = 4
# Values repeat, so that ties and equalities occur. The last three are left out of half the tensors.
FLOAT_VALUES = [0, 1, -1, 2, -3, 0.5, -0.75, 2.5, 7, -12, math.nan, math.inf, -math.inf]
INTEGER_VALUES = [0, 1, -1, 2, 3, -7, 100, 127, -128, 255, 2049, 30001, 123456789]
SCALARS = [0, 1, 2, 3, -1, -16, 128, 300, 0.5, -2.5, 0.1, -1e4, -1e30, math.inf, True]

# Each takes two square tensors and a scalar. Those that return nothing write to the first.
STEPS = """
a + b; a - b; a * b; a / b; a + s; s - a; a * s; a.add(b, alpha=2); a * b[0, 0]; a + b[0, 0]
a % b; a % s; a // b; a // s; a.fmod(b); a.div(b, rounding_mode="trunc"); a ** 2; a ** 3
-a; a.abs(); a.sign(); a.floor(); a.round(); a.relu(); a.square(); a.nan_to_num(1, 2, -3)
a & b; a | b; a ^ b; a & s; a | s; a ^ s; ~a; a << 3; a >> 2; a << (b & 3); a >> (b & 7)
a == b; a < b; a >= b; a != b; a == s; a > s; a <= s; a > b[0, 0]; a[0, 0] == b
a.isnan(); a.isinf(); a.isfinite(); a.logical_and(b); a.logical_xor(b); a.logical_not()
a.maximum(b); a.minimum(b); a.fmax(b); a.clamp(min=s); a.clamp(max=s); a.clamp(b, b + 1)
a.where(b > 0, b); torch.where(a > 0, s, b); a.masked_fill(b > 0, s); torch.full_like(a, s)
a.masked_fill(b > 0, s) == s; torch.where(a > 0, s, b) <= s; functional.pad(a, (1, -1), value=s)
a.to(b.dtype); a.float(); a.half(); a.bfloat16(); a.int(); a.to(torch.uint8); a.bool()
a.to(torch.float8_e4m3fn).float(); (a * 64).to(torch.float8_e4m3fn).float()
a.sum(0); a.sum(1, dtype=b.dtype); a.cumsum(1); a.cumsum(0, dtype=b.dtype); a.mean(1)
a.float().prod(0); a.prod(1, dtype=torch.int8); a.char() @ b.char(); a.float() @ b.float()
a.amax(0); a.min(1)[0]; a.cummax(1)[0]; a.median(1)[0]; a.any(0); a.all(1); a.count_nonzero(0)
a.sort(0)[0]; a.sort(1, descending=True)[0]; a.topk(2)[0].repeat(1, 2); a.kthvalue(2)[0]
a.sort(dim=1, descending=True, stable=True)[1]; a.topk(1, largest=False)[0]; a.short() @ b.short()
a.T; a[1]; a[:, 2:3]; a.diagonal(); a.flip(0); a.roll(1, 1); a.tril(); a.detach(); a.data
a.contiguous(); a.clone(); a.reshape(-1).view(4, 4); a.T.reshape(2, 8).view(4, 4)
torch.cat([a[:2], b[2:]]); a[[2, 0, 0, 3]]; a.view(a.dtype); a.roll(0, 0); a.flip([]); +a
a.diff(prepend=a[:, :1]); (a & 7).pow(b & 3); a.clamp(max=s) == s; a.to(b.dtype).to(a.dtype)
a.add_(b.clone()); a.mul_(s); a.sub_(b[0].clone()); a.copy_(b.clone()); a.neg_(); a.fill_(s)
a[1:3].zero_(); a[:, ::2].mul_(3); a.T[0].copy_(b[1].clone()); a.diagonal().fill_(s); a.t_()
a.masked_fill_(b > 0, s); a.clamp_(min=s); a.bitwise_xor_(b.clone()); a.data.add_(1)
a.__setitem__(b > 0, s); a.__setitem__((0, slice(1, 3)), s); setattr(a, "data", b + 1)
a.index_add_(0, torch.tensor([1, 1, 0, 3]), a.clone()); a.index_fill_(1, torch.tensor([2]), s)
a.scatter_(1, torch.tensor([[2], [0]]), s); torch.add(b, b, out=a); a.set_(a.clone())
"""
STEPS = [step for line in STEPS.strip().splitlines() for step in line.split("; ")]


@st.composite
def tensors(draw):
    dtype = draw(st.sampled_from(FLOATS + INTEGERS))
    values = FLOAT_VALUES if dtype.is_floating_point else INTEGER_VALUES
    values = values if draw(st.booleans()) else values[:-3]
    picks = draw(st.randoms(use_true_random=True)).choices(values, k=SIDE * SIDE)
    x = torch.tensor(picks).to(dtype).reshape(SIDE, SIDE)
    return x.T if draw(st.booleans()) else x


def run(program, x, y):
    """Return every tensor that the program names, since a write may reach any of them."""
    made = [x, y]
    for step, first, second, scalar in program:
        operands = {"a": made[first % len(made)], "b": made[second % len(made)], "s": scalar}
        result = eval(step, {"torch": torch, "functional": functional}, operands)
        if result is not None:
            is_square = result.shape == (SIDE, SIDE)
            made.append(result if is_square else result.expand(SIDE, SIDE).contiguous())
    return made


def is_defined(program, x, y):
    """Return whether PyTorch runs it, within the limits of `InRange`."""
    try:
        with InRange():
            run(program, x.clone(), y.clone())
    except (RuntimeError, TypeError, OverflowError):
        return False
    return True


class InRange(TorchDispatchMode):
    """Raises OverflowError where the truth is not meant to follow the library."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        floats = [
            x.double().flatten() for x in args if torch.is_tensor(x) and x.is_floating_point()
        ]
        given = torch.cat([torch.zeros(1), *floats])
        result = func(*args, **(kwargs or {}))
        if not torch.is_tensor(result) or result.dtype == torch.bool:
            return result
        sizes = result.double().abs()
        if result.is_floating_point():
            if sizes.isinf().any() and given.isfinite().all() and "div" not in str(func):
                raise OverflowError("the overflow of a float is a finding of its own")
            if result.dtype == torch.float32 and ((sizes > 2**24) & (sizes < 2**64)).any():
                raise OverflowError("the truth keeps digits of an integer that float32 drops")
        else:
            ends = torch.iinfo(result.dtype)
            if not ((ends.min <= given) & (given <= ends.max)).all() or sizes.max() > 2**50:
                raise OverflowError("C leaves the cast undefined, or float64 would lose digits")
        return result


PLACES = st.sampled_from([-1, -2, 0, 1, -3])
LINES = st.tuples(st.sampled_from(STEPS), PLACES, PLACES, st.sampled_from(SCALARS))


def runnable(lines, x, y):
    program = []
    for line in lines:
        if is_defined([*program, line], x, y):
            program.append(line)
    return program


def assert_agrees(program, x, y):
    own = [t.clone() for t in run(program, x.clone(), y.clone())]
    result = nt.check(nt.Case(lambda x, y: run(program, x, y), {"x": x, "y": y}, own))
    assert not result.outside, result


@settings(
    max_examples=60,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(st.lists(LINES, min_size=2, max_size=6), tensors(), tensors())
def test_random_program(lines, x, y):
    assert_agrees(runnable(lines, x, y), x, y)
