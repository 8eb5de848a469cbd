"""Normalisation. Statistics are taken in 32 bits or more."""

from __future__ import annotations

from namedmesh.core.dimensions import DimsLike, Shape
from namedmesh.core.dtypes import DTypeLike
from namedmesh.core.primitives import cast, widened
from namedmesh.core.scopes import layer_scope
from namedmesh.core.tensor import Tensor
from namedmesh.ops.elementwise import rsqrt, square
from namedmesh.ops.reductions import reduce_mean
from namedmesh.ops.variables import dtype_for, get_variable


def _unit_rms(x: Tensor, dims: Shape, epsilon: float) -> Tensor:
    return x * rsqrt(reduce_mean(square(x), dims) + epsilon)


def rms_norm(
    x: Tensor,
    dim: DimsLike,
    epsilon: float = 1e-6,
    name: str | None = None,
    *,
    variable_dtype: DTypeLike = None,
) -> Tensor:
    """Divides by the root mean square along `dim`, then multiplies by the variable `scale`."""
    wide = widened(x)
    dims = x.shape.select(dim)
    with layer_scope(name, "rms_norm"):
        scale = get_variable("scale", dims, 1, dtype_for(x, variable_dtype))
    return cast(_unit_rms(wide, dims, epsilon), x.dtype) * scale


def layer_norm(
    x: Tensor,
    dim: DimsLike,
    epsilon: float = 1e-6,
    name: str | None = None,
    *,
    variable_dtype: DTypeLike = None,
) -> Tensor:
    """Gives mean 0 and variance 1 along `dim`, then applies the variables `scale` and `bias`."""
    wide = widened(x)
    dims, dtype = x.shape.select(dim), dtype_for(x, variable_dtype)
    with layer_scope(name, "layer_norm"):
        scale, bias = get_variable("scale", dims, 1, dtype), get_variable("bias", dims, 0, dtype)
    return cast(_unit_rms(wide - reduce_mean(wide, dims), dims, epsilon), x.dtype) * scale + bias
