"""The model's parameters and buffers, beside the reference's."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch.nn import Module

from numtoolkit._floats.formats import format_of
from numtoolkit._graph.nodes import apply, given
from numtoolkit._graph.program import Program
from numtoolkit._models.judging import OUTPUT, Part, case_of
from numtoolkit._models.pytorch.running import joined, own_weights
from numtoolkit._models.pytorch.store import Kept
from numtoolkit._models.result import Culprit

_COMPUTED = 4 * 2.0**-23  # how far two devices may be apart on a buffer that each computes
_CHUNK = 1 << 22  # elements


@dataclass
class Weights:
    model: Module
    reference: Module
    narrow: torch.dtype  # the model's

    @cached_property
    def _tested(self) -> dict[str, torch.Tensor]:
        modules = self.model.named_modules(remove_duplicate=False)
        return {joined(n, w): x for n, module in modules for w, x in own_weights(module).items()}

    def _counterpart(self, name: str, meant: torch.Tensor) -> torch.Tensor | None:
        """Packed or quantised weights have none."""
        tested = self._tested.get(name)
        if tested is None or type(tested) not in (torch.Tensor, torch.nn.Parameter):
            return None
        are_floats = all(x.is_floating_point() and x.element_size() > 1 for x in (tested, meant))
        is_alike = tested.shape == meant.shape and (are_floats or tested.dtype == meant.dtype)
        return tested if is_alike and not tested.is_meta else None

    def for_tracing(self, name: str, meant: torch.Tensor, is_as_meant: bool) -> Kept:
        """The model's, or else the reference's in the type that the model would hold it in."""
        if (tested := self._counterpart(name, meant)) is not None:
            return Kept.of(meant, tested.dtype) if is_as_meant else Kept.of(tested)
        is_cast = isinstance(meant, torch.nn.Parameter) and meant.is_floating_point()
        return Kept.of(meant, self.narrow if is_cast else None)

    def differing(self) -> Iterator[Culprit]:
        """Those that are further from the reference's than their rounding."""
        for name, module in (
            self.reference.named_modules() if self.reference is not self.model else ()
        ):
            for weight, meant in own_weights(module).items():
                tested = self._counterpart(joined(name, weight), meant)
                is_counter = not meant.ndim and not meant.is_floating_point()
                if (
                    tested is not None
                    and not is_counter
                    and _differs(tested.detach(), meant.detach())
                ):
                    yield _as_culprit(name, weight, Kept.of(meant).array(), Kept.of(tested).array())


def _as_culprit(module: str, name: str, meant: np.ndarray, tested: np.ndarray) -> Culprit:
    program = Program({OUTPUT: apply("copy", given(name, meant.shape, format_of(meant.dtype)))})
    case = case_of(Part(module, "load", program, {name: meant}, {OUTPUT: tested}))
    note = f"The input is the reference's `{name}`, and the output is the model's."
    return Culprit(module, case, name, "load", (note,))


def _differs(tested: torch.Tensor, meant: torch.Tensor) -> bool:
    if torch.equal(tested, meant.to(tested.device, tested.dtype)):
        return False
    if not tested.is_floating_point():
        return True
    types = torch.finfo(tested.dtype), torch.finfo(meant.dtype)
    rtol, atol = max(_COMPUTED, *(t.eps for t in types)), max(t.tiny * t.eps for t in types)
    return not all(
        torch.allclose(a.double(), b.to(a.device, a.dtype).double(), rtol, atol, equal_nan=True)
        for a, b in zip(tested.flatten().split(_CHUNK), meant.flatten().split(_CHUNK), strict=True)
    )
