"""Dot-product attention, over a whole sequence or one position at a time."""

from __future__ import annotations

import math
from typing import NamedTuple

from namedmesh.core.dimensions import Dimension, DimLike, DimsLike, Shape, union
from namedmesh.core.dtypes import DTypeLike
from namedmesh.core.errors import Error
from namedmesh.core.graph import require_tensor
from namedmesh.core.primitives import cast, where, widened
from namedmesh.core.scopes import layer_scope
from namedmesh.core.tensor import Tensor
from namedmesh.layers.linear import dense
from namedmesh.layers.positions import rotary
from namedmesh.ops import creation
from namedmesh.ops.einsum import einsum
from namedmesh.ops.random import dropout
from namedmesh.ops.reductions import softmax
from namedmesh.ops.reshape import rename_dimension
from namedmesh.ops.slicing import set_at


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
        zeros = creation.zeros(others + [_memory_dim(length, others + kv), kv], dtype)
        return KVCache(zeros, zeros)

    @property
    def memory_dim(self) -> Dimension:
        return self.keys.shape[-2]

    def updated(self, position: Tensor, key: Tensor, value: Tensor) -> KVCache:
        dim = self.memory_dim
        return KVCache(
            set_at(self.keys, position, dim, key), set_at(self.values, position, dim, value)
        )


def _memory_dim(length: Dimension, beside: Shape) -> Dimension:
    return length.derive(beside.fresh(f"memory_{length.name}"))


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    memory_dim: DimLike,
    key_dim: DimLike,
    mask: Tensor | None = None,
    *,
    scale: float | None = None,
    dropout_rate: float = 0.0,
) -> Tensor:
    """The mean of `v` along `memory_dim`, weighted by softmax(scale * q . k).

    `scale` is 1 / sqrt(size of `key_dim`) by default. A query sees what the boolean `mask` allows,
    and gives zeros if that is nothing.
    """
    memory, key = require_tensor(k).shape[memory_dim], require_tensor(q).shape[key_dim]
    if memory.name in q.shape:
        raise Error(f'the queries {q.shape} have "{memory.name}" too. Rename it in k and v.')
    k.shape.select(key)
    require_tensor(v).shape.select(memory)
    pairs = union([q.shape, k.shape]) - key
    # The order that a batched matmul gives: what both have, then queries, then memory.
    shared = q.shape & k.shape - key
    order = shared + (pairs - shared - memory) + memory
    scores = einsum([widened(q) * (key.size**-0.5 if scale is None else scale), widened(k)], order)
    if mask is not None:
        scores = where(mask, scores, -math.inf)
    weights = dropout(cast(softmax(scores, memory), v.dtype), dropout_rate)
    result = union([weights.shape, v.shape]) - memory
    return einsum([weights, v], (q.shape & result) + (result - q.shape))


def causal_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    length_dim: DimLike,
    key_dim: DimLike,
    *,
    scale: float | None = None,
    dropout_rate: float = 0.0,
) -> Tensor:
    """`attention` in which each position of `length_dim` sees itself and those before it."""
    length = require_tensor(q).shape[length_dim]
    memory = _memory_dim(length, union([require_tensor(x).shape for x in (q, k, v)]))
    k, v = (rename_dimension(x, length, memory) for x in (k, v))
    mask = creation.range(length) >= creation.range(memory)
    return attention(q, k, v, memory, key_dim, mask, scale=scale, dropout_rate=dropout_rate)


def self_attention(
    x: Tensor,
    heads: Dimension,
    kv: Dimension,
    positions: Tensor,
    cache: KVCache | None = None,
    name: str | None = None,
    *,
    use_rotary: bool = False,
    dropout_rate: float = 0.0,
) -> tuple[Tensor, KVCache | None]:
    """Causal multi-head attention over the last dimension of `x`, and the updated cache.

    Without a cache, `positions` is `range(length)`. With one, `x` has no length and `positions` is
    its place in the cache. Variables: `q/kernel`, `k/kernel`, `v/kernel` and `o/kernel`.
    """
    if cache is None and len(require_tensor(positions, "positions").shape) != 1:
        raise Error(f"without a cache, positions must be range(length), not {positions.shape}.")
    with layer_scope(name, "self_attention"):
        q, k, v = (dense(x, [heads, kv], use_bias=False, name=each) for each in "qkv")
        if use_rotary:
            q, k = rotary(q, positions, kv), rotary(k, positions, kv)
        if cache is None:
            mixed = causal_attention(q, k, v, positions.shape[0], kv, dropout_rate=dropout_rate)
        else:
            cache = cache.updated(positions, k, v)
            seen = creation.range(cache.memory_dim) <= positions
            mixed = attention(q, *cache, cache.memory_dim, kv, seen, dropout_rate=dropout_rate)
        return dense(mixed, x.shape[-1], [heads, kv], use_bias=False, name="o"), cache
