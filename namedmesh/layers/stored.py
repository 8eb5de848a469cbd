"""Matrices stored for decoding: outputs first, in float32, bfloat16, float16 or int8."""

from __future__ import annotations

import math
from typing import NamedTuple

from namedmesh.core.dimensions import Shape
from namedmesh.core.errors import Error
from namedmesh.core.primitives import cast, stop_gradient, widened, with_gradient
from namedmesh.core.tensor import Tensor
from namedmesh.ops import initializers
from namedmesh.ops.einsum import einsum
from namedmesh.ops.elementwise import floor, maximum
from namedmesh.ops.gather import gather
from namedmesh.ops.random import random_uniform
from namedmesh.ops.reductions import reduce_max
from namedmesh.ops.variables import get_variable
from namedmesh.ops.weight_product import weight_product

WEIGHT_DTYPES = ("float32", "bfloat16", "float16", "int8")
INT8_PEAK = 127
SCALE_SUFFIX = "_scale"


def checked_weight_dtype(name: str) -> str:
    if name not in WEIGHT_DTYPES:
        raise Error(f"the weights' type must be one of {list(WEIGHT_DTYPES)}, not {name!r}.")
    return name


class StoredMatrix(NamedTuple):
    """`values` [outputs..., inputs...]. In int8 they stand for `values * scale` [outputs...]."""

    values: Tensor
    scale: Tensor | None

    @staticmethod
    def get(name: str, outputs: Shape, inputs: Shape, stddev: float, dtype: str) -> StoredMatrix:
        """The variable `name` and, in int8, `<name>_scale`."""
        shape = outputs + inputs
        if checked_weight_dtype(dtype) != "int8":
            return StoredMatrix(get_variable(name, shape, initializers.normal(stddev), dtype), None)
        levels = initializers.Initializer(
            lambda dims, _: random_uniform(dims, -INT8_PEAK, INT8_PEAK)
        )
        unit = stddev * math.sqrt(3) / INT8_PEAK
        return StoredMatrix(
            get_variable(name, shape, levels, dtype),
            get_variable(name + SCALE_SUFFIX, outputs, unit),
        )

    def rows(self, ids: Tensor) -> Tensor:
        """The float32 rows at `ids` along the first dimension."""
        dim = self.values.shape[0]
        rows = cast(gather(self.values, ids, dim), "float32")
        return rows if self.scale is None else rows * gather(self.scale, ids, dim)

    def times(self, x: Tensor) -> Tensor:
        """The product with `x`, which is rounded to the matrix's type. Sums are float32."""
        values, scale = self
        if values.dtype.name in ("float32", "bfloat16"):
            return cast(weight_product(cast(x, values.dtype), values), x.dtype)
        # The two narrow ranges need each row of activations scaled to fit.
        wide = cast(x, "float32")
        peak = maximum(reduce_max(abs(stop_gradient(wide)), x.shape & values.shape), 1e-30)
        if scale is None:
            return cast(weight_product(cast(wide / peak, values.dtype), values) * peak, x.dtype)
        levels = cast(floor(stop_gradient(wide) * (INT8_PEAK / peak) + 0.5), values.dtype)
        y = cast(weight_product(levels, values), "float32") * (peak / INT8_PEAK)
        y = with_gradient(y, wide, lambda dy, *_: einsum([dy, cast(values, "float32")], x.shape))
        return cast(widened(y) * scale, x.dtype)
