"""First values of variables, made of named ops so that each processor makes only its own slice."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from namedmesh.core import primitives
from namedmesh.core.dimensions import Shape
from namedmesh.core.dtypes import DType
from namedmesh.core.tensor import Tensor
from namedmesh.ops.random import random_normal, random_uniform

__all__ = ["Initializer", "constant", "glorot_uniform", "normal", "uniform"]


@dataclass(frozen=True)
class Initializer:
    """Wraps `make(shape, dtype)`, which builds a tensor from named ops."""

    make: Callable[[Shape, DType], Tensor]


def constant(value: float) -> Initializer:
    """Every element is `value`."""
    return Initializer(lambda shape, dtype: primitives.constant(value, shape, dtype))


def normal(stddev: float = 1.0, mean: float = 0.0) -> Initializer:
    """Normal numbers."""
    return Initializer(lambda shape, dtype: random_normal(shape, mean, stddev, dtype))


def uniform(minval: float, maxval: float) -> Initializer:
    """Uniform numbers."""
    return Initializer(lambda shape, dtype: random_uniform(shape, minval, maxval, dtype))


def glorot_uniform() -> Initializer:
    """Glorot and Bengio's, taking the last two dimensions for the inputs and the outputs."""

    def make(shape: Shape, dtype: DType) -> Tensor:
        inputs, outputs = (shape.sizes[-2:] * 2 or (1, 1))[:2]
        limit = math.sqrt(6 / ((inputs + outputs) * shape[:-2].size))
        return random_uniform(shape, -limit, limit, dtype)

    return Initializer(make)
