"""From a whole model to the part at fault."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from numtoolkit._case.parameters import checked_causes
from numtoolkit._engine.progress import progress_bar, showing_progress
from numtoolkit._errors import InputError
from numtoolkit._limits import checked_seconds
from numtoolkit._models.judging import Judge
from numtoolkit._models.result import Located


def locate(
    model: Any,
    inputs: Mapping[str, Any] | tuple[Any, ...],
    *,
    reference: Any = None,
    backward: bool = False,
    allow: Sequence[str] | None = None,
    seconds: float | None = None,
    progress: bool = True,
) -> Located:
    """Run a model once, and judge each part on the inputs that it really got.

    `inputs` is a dict of keyword arguments or a tuple of positional ones. `reference` is what the
    model should compute, with the same module names; by default, its own code and weights.
    `backward` also judges each module's gradients.
    `allow` lists causes that any part may have, and `seconds` limits the search for each culprit's.
    An interrupt gives what was found so far.
    """
    if not isinstance(inputs, Mapping | tuple | list):
        raise InputError(
            f"`inputs` is a {type(inputs).__name__}, but must be a dict of keyword arguments or a "
            "tuple of positional ones, such as (x,)."
        )
    args, kwargs = ((), dict(inputs)) if isinstance(inputs, Mapping) else (tuple(inputs), {})
    seconds = None if seconds is None else checked_seconds(seconds)
    torch = sys.modules.get("torch")
    if not (torch and isinstance(model, torch.nn.Module)):
        raise InputError(f"`model` is a {type(model).__name__}, but must be a torch.nn.Module.")
    from numtoolkit._models.pytorch import examine

    with progress_bar(progress, None, "part") as bar, showing_progress(False):
        judge, is_interrupted = Judge(checked_causes(allow) or (), seconds, bar), True
        with suppress(KeyboardInterrupt):
            examine(judge, model, args, kwargs, reference, backward)
            is_interrupted = False
        located = judge.located(type(model).__name__, is_interrupted)
        judge.expect(len(located.culprits))
        with suppress(KeyboardInterrupt):  # a finding that is not made now is made when it is read
            for culprit in () if is_interrupted else located.culprits:
                judge.advance(f"{culprit.name}: {culprit.finding.cause}")
    return located
