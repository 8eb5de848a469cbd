"""Position encodings."""

from __future__ import annotations

import math

from namedmesh.core.dimensions import DimLike
from namedmesh.core.errors import Error
from namedmesh.core.primitives import cast, where, widened
from namedmesh.core.tensor import Tensor
from namedmesh.ops import creation
from namedmesh.ops.elementwise import cos, exp, sin
from namedmesh.ops.slicing import shift


def rotary(x: Tensor, positions: Tensor, dim: DimLike, base: float = 10000.0) -> Tensor:
    """Rotates the pair (j, j + n/2) of `dim` by the angle position * base^(-2j/n)."""
    wide = widened(x)
    dim = x.shape[dim]
    half, odd = divmod(dim.size, 2)
    if odd:
        raise Error(f"rotary positions need an even size, not {dim}.")
    index = creation.range(dim, wide.dtype)
    is_first = index < half
    frequency = exp(where(is_first, index, index - half) * (-math.log(base) / half))
    angle = cast(positions, wide.dtype) * frequency
    partner = shift(wide, half, dim, wrap=True)
    return cast(wide * cos(angle) + partner * where(is_first, -sin(angle), sin(angle)), x.dtype)
