"""Learning rates as functions of the number of steps taken, a float32 scalar."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeAlias

from namedmesh.core.errors import Error
from namedmesh.core.primitives import where
from namedmesh.core.tensor import Tensor
from namedmesh.ops.elementwise import cos, minimum

Schedule: TypeAlias = Callable[[Tensor], Tensor]


def _warmup_then(
    decay: Schedule, peak: float, warmup_steps: int, total_steps: int, final: float
) -> Schedule:
    if not 0 <= warmup_steps <= total_steps:
        raise Error(f"warmup_steps ({warmup_steps}) must be from 0 to total_steps ({total_steps}).")

    def schedule(step: Tensor) -> Tensor:
        progress = minimum((step - warmup_steps) / max(total_steps - warmup_steps, 1), 1)
        rising = peak * (step + 1) / max(warmup_steps, 1)
        return where(step < warmup_steps, rising, final + (peak - final) * decay(progress))

    return schedule


def warmup_cosine(peak: float, warmup_steps: int, total_steps: int, final: float = 0.0) -> Schedule:
    """Rises evenly to `peak`, then falls along half a cosine to `final` at `total_steps`."""
    return _warmup_then(
        lambda t: (1 + cos(math.pi * t)) / 2, peak, warmup_steps, total_steps, final
    )


def warmup_linear(peak: float, warmup_steps: int, total_steps: int, final: float = 0.0) -> Schedule:
    """Rises evenly to `peak`, then falls evenly to `final` at `total_steps`."""
    return _warmup_then(lambda t: 1 - t, peak, warmup_steps, total_steps, final)


def inverse_sqrt(peak: float, warmup_steps: int) -> Schedule:
    """Rises evenly to `peak`, then falls as one over the root of the step."""
    if warmup_steps < 1:
        raise Error(f"warmup_steps must be 1 or more, not {warmup_steps!r}.")
    return lambda step: (
        peak * minimum((step + 1) / warmup_steps, (warmup_steps / (step + 1)) ** 0.5)
    )
