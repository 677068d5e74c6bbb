"""Locate the faults of a PyTorch model."""

import threading
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch.nn import Module

from numtoolkit._errors import InputError
from numtoolkit._models.judging import Judge, Part, Shares, split
from numtoolkit._models.pytorch.parts import Parts, Weights
from numtoolkit._models.pytorch.recording import Recorder
from numtoolkit._models.pytorch.reference import ROOT, Reference, Visit
from numtoolkit._models.pytorch.running import Saved, commonest_type, joined
from numtoolkit._models.pytorch.tensors import Difference, Keeper
from numtoolkit._models.pytorch.trees import Arguments
from numtoolkit._results.located import CallError
from numtoolkit._wording import listing

_ONE_AT_A_TIME = threading.RLock()  # a model that another thread is running has other weights
_NOISE = 32  # epsilons, by which two runs of a model in one type may differ
_ROOM_BESIDE_A_GPU = 8 << 30  # bytes of the host's memory, which such a model does not need


def examine(*arguments: Any) -> None:
    with _ONE_AT_A_TIME:
        _examine(*arguments)


def _examine(
    model: Module, meant: Module | None, backward: bool, judge: Judge, args: Any, kwargs: Any
) -> None:
    if not isinstance(meant, Module | None):
        raise InputError(
            f"`reference` is a {type(meant).__name__}, but must be a torch.nn.Module with the "
            "model's module names. For one function, use nt.Case."
        )
    meant = model if meant is None else meant
    given = Arguments.of(meant, args, kwargs)
    narrow = commonest_type(model.parameters()) or commonest_type(given.ports().values())
    narrow = narrow or torch.float32
    wide = torch.float64 if meant is model and narrow.itemsize > 2 else torch.float32
    wide = torch.promote_types(wide, commonest_type(meant.parameters()) or narrow)
    modules, counterparts = _counterparts(model, meant)
    room = 0 if all(weight.is_cpu for weight in model.parameters()) else _ROOM_BESIDE_A_GPU
    with torch.inference_mode(False), Keeper(room) as keeper:
        saved = Saved(keeper, model, given)
        calls = Recorder(modules, counterparts, keeper, backward).run(given, saved)
        saved = saved if meant is model else Saved(keeper, meant, given)
        reference = Reference(counterparts, given, saved, wide, narrow, calls, keeper)
        try:
            truth = reference.run_freely()
        except (RuntimeError, AssertionError, TypeError):  # a kernel that takes one type only
            reference = Reference(counterparts, given, saved, None, narrow, calls, keeper)
            truth = reference.run_freely()
            judge.notes.append(f"The reference does not run in {wide}, so its errors are left out.")
        reference.run_in_step()
        if len(reference.visits) == 1 < len(list(model.modules())):
            judge.notes.append("No inner module has a counterpart, so the model is one part.")
        judge.expect(len(reference.visits) * (1 + backward) + 1)
        judge.has_nan_output = any(x.fetch().isnan().any() for x in calls[ROOT].outputs.values())
        parts = Parts(reference, Weights(model, meant, narrow))
        _judge_outputs(judge, parts)
        if backward:
            _judge_gradients(judge, parts)
        judge.advance("shares")
        judge.shares = _shares(reference, truth)


def _counterparts(model: Module, meant: Module) -> tuple[dict[str, Module], dict[str, Module]]:
    """Return the modules that both have, by name. What is compiled as one is judged as one."""
    theirs, seen = dict(meant.named_modules(remove_duplicate=False)), set()
    modules = {}
    for name, module in model.named_modules():
        if name in theirs and id(theirs[name]) not in seen and "_orig_mod" not in name.split("."):
            modules[name] = module
            seen.add(id(theirs[name]))
    return modules, {name: theirs[name] for name in modules}


def _judge_outputs(judge: Judge, parts: Parts) -> None:
    reference, differing = parts.reference, list(parts.weights.differing())
    for key, visit in reference.visits.items():
        judge.rows.append(CallError(key[0], visit.own_error, reference.carried[key]))
        try:
            part, reason = parts.of(visit)
        except InputError as error:
            part, reason = None, str(error)
        used = [one for one in differing if _may_use(key[0], part, reason, one)]
        differing = [one for one in differing if one not in used]
        if reason is not None:
            judge.skip(key[0], reason)
        _judge_one(judge, parts, visit, part, used)
        judge.advance(key[0])
    if differing:
        names = listing([f"`{joined(one.name, one.about)}`" for one in differing])
        judge.notes.append(f"Not the reference's, but not used in this run either: {names}.")


def _may_use(name: str, part: Part | None, reason: str | None, weight: Part) -> bool:
    whole, prefix = joined(weight.name, weight.about), f"{name}." if name else ""
    if not whole.startswith(prefix):
        return False
    if reason is not None or (part and any(s.kind == "opaque" for s in part.program.nodes)):
        return True
    inner = whole.removeprefix(prefix)
    return part is not None and not part.inputs.keys().isdisjoint((inner, f"self.{inner}"))


def _judge_one(
    judge: Judge, parts: Parts, visit: Visit, part: Part | None, differing: list[Part]
) -> None:
    is_right = part is None or judge.passes(part)
    has_own_layout = any(w.name == visit.key[0] for w in differing) or visit.key[0] in parts.relaid
    if not is_right and has_own_layout:
        # A kernel may want its weights in another layout, or with a constant folded in.
        meant = parts.of(visit, as_meant=True)[0]
        if meant is not None and judge.passes(meant):
            parts.relaid.add(visit.key[0])
            judge.notes += [
                f"`{joined(w.name, w.about)}` differs from the reference's, but the module gives "
                "the reference's result."
                for w in differing
            ]
            differing, is_right = [], True
    for weight in differing:
        judge.blame(weight)
    if part is not None:
        judge.record(part, is_right)


def _judge_gradients(judge: Judge, parts: Parts) -> None:
    settled = judge.blamed | judge.unjudged.keys()
    for (name, _), visit in reversed(parts.reference.visits.items()):
        try:
            if name not in settled and (part := parts.gradient_of(visit)) is not None:
                is_right = judge.passes(part)
                if not is_right and any(one.call.has_side_gradient for one in visit.family()):
                    raise InputError("Some of it may pass through an attribute of a module.")
                judge.record(part, is_right)
        except InputError as error:
            judge.skip(name, f"Its gradient was not judged. {error}")
        judge.advance(name)


def _shares(reference: Reference, truth: Mapping[str, torch.Tensor]) -> Shares:
    if (path := reference.final_output(truth)) is None:
        return Shares()
    final = Difference.of(reference.visits[ROOT].outputs[path].actual.fetch(), truth[path])
    direction = final.error / final.error.double().square().sum().to(final.error.dtype)
    own: dict[str, float] = {}
    for (name, _), visit in reference.visits.items():
        own[name] = max(own.get(name, 0.0), visit.own_error)

    def derivatives(names: Collection[str]) -> dict[str, float]:
        try:
            return dict(zip(names, reference.derivatives(names, path, direction), strict=True))
        except RuntimeError:  # a kernel with no gradient
            return dict.fromkeys(names, 0.0)

    def outcome(names: Collection[str]) -> tuple[float, float]:
        left = Difference.of(reference.run_with_errors(names)[path], truth[path])
        return float((left.error * direction).sum()), left.size

    noise = _NOISE * torch.finfo(final.truth.dtype).eps
    return split(final.size, own, derivatives, outcome, noise)
