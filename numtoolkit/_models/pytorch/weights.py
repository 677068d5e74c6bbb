"""The model's parameters and buffers, beside the reference's."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch.nn import Module

from numtoolkit._floats.formats import format_of
from numtoolkit._graph.nodes import apply, given
from numtoolkit._graph.program import Program
from numtoolkit._models.judging import OUTPUT, Part
from numtoolkit._models.pytorch.running import joined, own_weights
from numtoolkit._models.pytorch.tensors import Kept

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
        """Return the model's own weight, unless it is packed or quantised."""
        tested = self._tested.get(name)
        if tested is None or type(tested) not in (torch.Tensor, torch.nn.Parameter):
            return None
        are_floats = all(x.is_floating_point() and x.element_size() > 1 for x in (tested, meant))
        is_alike = tested.shape == meant.shape and (are_floats or tested.dtype == meant.dtype)
        return tested if is_alike and not tested.is_meta else None

    def for_tracing(self, name: str, meant: torch.Tensor, is_as_meant: bool) -> Kept:
        """Return the model's, or else the reference's in the type that the model would give it."""
        if (tested := self._counterpart(name, meant)) is not None:
            return Kept.of(meant, tested.dtype) if is_as_meant else Kept.of(tested)
        is_cast = isinstance(meant, torch.nn.Parameter) and meant.is_floating_point()
        return Kept.of(meant, self.narrow if is_cast else None)

    def differing(self) -> Iterator[Part]:
        """Yield the loading of each that is further from the reference's than its rounding."""
        modules = self.reference.named_modules() if self.reference is not self.model else ()
        for name, module in modules:
            for weight, meant in own_weights(module).items():
                tested = self._counterpart(joined(name, weight), meant)
                is_counter = not meant.ndim and not meant.is_floating_point()
                if tested is None or is_counter or not _differs(tested.detach(), meant.detach()):
                    continue
                x, actual = Kept.of(meant).array(), {OUTPUT: Kept.of(tested).array()}
                copy = Program({OUTPUT: apply("copy", given(weight, x.shape, format_of(x.dtype)))})
                note = f"The input is the reference's `{weight}`, and the output is the model's."
                yield Part(name, "load", copy, {weight: x}, actual, notes=(note,), about=weight)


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
