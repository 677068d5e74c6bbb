"""How far a recorded tensor is from the reference's, which is in a wider type."""

import math
from dataclasses import dataclass

import numpy as np
import torch

_A_MASK = -1e8  # a number below this only shuts an element out of a softmax


@dataclass(frozen=True)
class Difference:
    error: torch.Tensor  # zero at masks, and where the reference is not finite
    truth: torch.Tensor  # likewise

    @classmethod
    def of(cls, actual: torch.Tensor, truth: torch.Tensor) -> "Difference":
        lowest = torch.finfo(actual.dtype).min
        truth = truth.detach().to(torch.promote_types(truth.dtype, torch.float32))
        error = actual.to(truth.device).to(truth.dtype) - truth
        low, high = truth.aminmax() if truth.numel() else (0, 0)
        if not max(lowest / 2, _A_MASK) < low <= high < math.inf:
            is_mask = (truth < _A_MASK) | ((truth / lowest - 1).abs() < 0.01)
            is_idle = (is_mask & (error + truth < truth.clamp(min=-2e4) / 4)) | ~truth.isfinite()
            error, truth = error.masked_fill(is_idle, 0), truth.masked_fill(is_idle, 0)
        return cls(error, truth)

    @property
    def size(self) -> float:
        """Relative to the reference's norm, or to 1 if that is zero. NaN counts as infinite."""
        error, truth = (float(x.norm()) for x in (self.error, self.truth))
        if math.isinf(error + truth):  # the squares may have overflowed
            error, truth = (float(x.double().norm()) for x in (self.error, self.truth))
        return math.inf if math.isnan(error) else error / (truth or 1)

    def suspects(self) -> list[tuple[int, ...]]:
        """The elements furthest off: outright, and for their own size and their row's."""
        if not self.error.ndim or not self.error.numel():
            return []
        error, size = self.error.abs().nan_to_num(math.inf), self.truth.abs()
        scale = size + size.mean(-1, keepdim=True) / 4 + torch.finfo(size.dtype).tiny
        places = (int(x.argmax()) for x in (error, error / scale))
        return [tuple(map(int, np.unravel_index(place, error.shape))) for place in places]
