"""The keys and values that attention keeps from step to step."""

from __future__ import annotations

from typing import NamedTuple

from namedmesh.core.dimensions import Dimension, DimsLike, Shape
from namedmesh.core.dtypes import DTypeLike
from namedmesh.core.tensor import Tensor
from namedmesh.layers.attention import memory_dim_for
from namedmesh.ops import creation
from namedmesh.ops.dynamic import set_at


class KVCache(NamedTuple):
    """Keys and values of the positions so far, each [..., heads, memory length, kv]."""

    keys: Tensor
    values: Tensor

    @staticmethod
    def empty(
        batch: DimsLike,
        heads: Dimension,
        length: Dimension,
        kv: Dimension,
        dtype: DTypeLike = "float32",
    ) -> KVCache:
        others = Shape(batch) + heads
        zeros = creation.zeros(others + [memory_dim_for(length, others + kv), kv], dtype)
        return KVCache(zeros, zeros)

    @property
    def memory_dim(self) -> Dimension:
        return self.keys.shape[-2]

    def updated(self, position: Tensor, key: Tensor, value: Tensor) -> KVCache:
        dim = self.memory_dim
        return KVCache(
            set_at(self.keys, position, dim, key), set_at(self.values, position, dim, value)
        )
