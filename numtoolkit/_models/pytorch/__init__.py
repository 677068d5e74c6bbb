"""Locate the faults of a PyTorch model."""

import threading
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import closing
from functools import partial
from typing import Any

import torch
from torch.nn import Module

from numtoolkit._errors import InputError
from numtoolkit._models.judging import Judge, Part
from numtoolkit._models.pytorch.parts import OwnCode, differing, paired_weights
from numtoolkit._models.pytorch.reference import ROOT, Reference
from numtoolkit._models.pytorch.running import Recorder, Saved
from numtoolkit._models.pytorch.tensors import Arguments, Keeper, joined, tensors_in
from numtoolkit._results.located import CallError
from numtoolkit._wording import listing

_ONE_AT_A_TIME = threading.RLock()  # a model that another thread is running has other weights
_ROOM_BESIDE_A_GPU = 8 << 30  # bytes of the host's memory, which such a model does not need


def examine(
    model: Module, meant: Module | None, backward: bool, judge: Judge, args: Any, kwargs: Any
) -> None:
    if not isinstance(meant, Module | None):
        raise InputError(
            f"`reference` is a {type(meant).__name__}, but must be a torch.nn.Module with the "
            "model's module names. For one function, use nt.Case."
        )
    meant = model if meant is None else meant
    given = Arguments(meant, args, kwargs)
    with _ONE_AT_A_TIME, torch.inference_mode(False), closing(Keeper(_room(model))) as keeper:
        narrow = _commonest_type(tensors_in(given).values(), torch.float32)
        narrow = _commonest_type(model.parameters(), narrow)
        wide = torch.float64 if meant is model and narrow.itemsize > 2 else torch.float32
        wide = torch.promote_types(wide, _commonest_type(meant.parameters(), narrow))
        modules, counterparts = _counterparts(model, meant)
        saved = Saved(keeper, model, given)
        calls = Recorder(saved, modules, backward).run(counterparts)
        saved = saved if meant is model else Saved(keeper, meant, given)
        try:
            truth = (reference := Reference(saved, counterparts, calls, narrow, wide)).run_freely()
        except (RuntimeError, AssertionError, TypeError):  # a kernel that takes one type only
            truth = (reference := Reference(saved, counterparts, calls, narrow, None)).run_freely()
            judge.notes.append(f"The reference does not run in {wide}, so its errors are left out.")
        reference.run_in_step()
        if len(reference.visits) == 1 < len(list(model.modules())):
            judge.notes.append("No inner module has a counterpart, so the model is one part.")
        judge.expect(len(reference.visits) * (1 + backward) + 1)
        judge.has_nan_output = any(x.fetch().isnan().any() for x in calls[ROOT].outputs.values())
        weights = paired_weights(model, meant)
        code_of = partial(OwnCode, reference, weights)
        relaid = _judge_outputs(judge, reference, code_of, list(differing(weights, meant)))
        if backward:
            _judge_gradients(judge, reference, code_of, relaid)
        judge.advance("shares")
        judge.shares = reference.shares(truth)


def _room(model: Module) -> int:
    return 0 if all(weight.is_cpu for weight in model.parameters()) else _ROOM_BESIDE_A_GPU


def _commonest_type(tensors: Iterable[torch.Tensor], default: torch.dtype) -> torch.dtype:
    """Return the float type, of 16 bits or more, that most of the elements have."""
    sizes: Counter[torch.dtype] = Counter()
    for tensor in tensors:
        if tensor.is_floating_point() and tensor.element_size() > 1:
            sizes[tensor.dtype] += tensor.numel()
    return max(sizes, key=sizes.__getitem__, default=default)


def _counterparts(model: Module, meant: Module) -> tuple[dict[str, Module], dict[str, Module]]:
    """Return the modules that both have, by name. What is compiled as one is judged as one."""
    theirs, seen = dict(meant.named_modules(remove_duplicate=False)), set()
    modules = {}
    for name, module in model.named_modules():
        if name in theirs and id(theirs[name]) not in seen and "_orig_mod" not in name.split("."):
            modules[name] = module
            seen.add(id(theirs[name]))
    return modules, {name: theirs[name] for name in modules}


def _judge_outputs(
    judge: Judge, reference: Reference, code_of: Callable[..., OwnCode], unused: list[Part]
) -> set[str]:
    """Return the modules whose weights differ on purpose. `unused` has all that differ."""
    relaid: set[str] = set()
    for (name, _), visit in reference.visits.items():
        judge.rows.append(CallError(name, visit.own_error, reference.carried[visit.key]))
        try:
            part, reason = code_of(visit).forward()
        except InputError as error:
            part, reason = None, str(error)
        if reason is not None:
            judge.skip(name, reason)
        used = [weight for weight in unused if _may_use(name, part, reason, weight)]
        unused = [weight for weight in unused if weight not in used]
        is_right = part is None or judge.passes(part)
        if not is_right and name in {*relaid, *(weight.name for weight in used)}:
            # A kernel may want its weights in another layout, or with a constant folded in.
            meant, _ = code_of(visit, as_meant=True).forward()
            if meant is not None and judge.passes(meant):
                relaid.add(name)
                said = "differs from the reference's, but the module gives the reference's result."
                judge.notes += [f"`{joined(one.name, one.about)}` {said}" for one in used]
                used, is_right = [], True
        for weight in used:
            judge.blame(weight)
        if part is not None:
            judge.record(part, is_right)
        judge.advance(name)
    if unused:
        names = listing([f"`{joined(one.name, one.about)}`" for one in unused])
        judge.notes.append(f"Not the reference's, but not used in this run either: {names}.")
    return relaid


def _may_use(name: str, part: Part | None, reason: str | None, weight: Part) -> bool:
    whole, prefix = joined(weight.name, weight.about), f"{name}." if name else ""
    if not whole.startswith(prefix):
        return False
    if reason is not None or (part and any(s.kind == "opaque" for s in part.program.nodes)):
        return True
    inner = whole.removeprefix(prefix)
    return part is not None and not part.inputs.keys().isdisjoint((inner, f"self.{inner}"))


def _judge_gradients(
    judge: Judge, reference: Reference, code_of: Callable[..., OwnCode], relaid: set[str]
) -> None:
    settled = judge.blamed | judge.unjudged.keys()
    for (name, _), visit in reversed(reference.visits.items()):
        try:
            if name not in settled and (part := code_of(visit, name in relaid).backward()):
                is_right = judge.passes(part)
                if not is_right and any(one.call.has_side_gradient for one in visit.family()):
                    raise InputError("Some of it may pass through an attribute of a module.")
                judge.record(part, is_right)
        except InputError as error:
            judge.skip(name, f"Its gradient was not judged. {error}")
        judge.advance(name)
