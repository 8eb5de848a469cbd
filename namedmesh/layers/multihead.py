"""Multi-head attention with its projections: self, cross and grouped-query, whole or stepwise."""

from __future__ import annotations

from typing import Any

from namedmesh.core.dimensions import Dimension, DimLike, Shape
from namedmesh.core.errors import Error
from namedmesh.core.graph import require_tensor
from namedmesh.core.scopes import layer_scope
from namedmesh.core.tensor import Tensor
from namedmesh.layers.attention import attention, memory_dim_for
from namedmesh.layers.decoding.cache import KVCache
from namedmesh.layers.linear import dense
from namedmesh.layers.positions import rotary
from namedmesh.ops import creation
from namedmesh.ops.reshape import rename_dimension, replace_dimensions


def _project(x: Tensor, heads: Dimension, kv: Dimension, name: str) -> Tensor:
    return dense(x, [heads, kv], use_bias=False, name=name)


def _key_heads(heads: Dimension, count: int | None, beside: Shape) -> Dimension:
    if count is None or count == heads.size:
        return heads
    if count < 1 or heads.size % count:
        raise Error(f"kv_heads ({count}) must divide {heads}.")
    return heads.derive(beside.fresh(f"kv_{heads.name}"), count)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    memory: Dimension,
    shared: Dimension,
    io: Dimension,
    **options: Any,
) -> Tensor:
    """For q [..., heads, kv]. Consecutive heads share a key head. Ends with the projection `o`."""
    heads, kv = q.shape[-2:]
    if shared == heads:
        mixed = attention(q, k, v, memory, kv, **options)
    else:
        groups = [shared, Dimension(q.shape.fresh("head_in_group"), heads.size // shared.size)]

        def grouped(x: Any) -> Any:
            has_heads = isinstance(x, Tensor) and heads in x.shape
            return replace_dimensions(x, heads, groups) if has_heads else x

        options = {name: grouped(value) for name, value in options.items()}
        mixed = replace_dimensions(
            attention(grouped(q), k, v, memory, kv, **options), groups, heads
        )
    return dense(mixed, io, [heads, kv], use_bias=False, name="o")


def self_attention(
    x: Tensor,
    heads: Dimension,
    kv: Dimension,
    positions: Tensor,
    cache: KVCache | None = None,
    name: str | None = None,
    *,
    causal: bool = True,
    kv_heads: int | None = None,
    use_rotary: bool = False,
    mask: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, KVCache | None]:
    """Multi-head attention over the last dimension of `x`, and the updated cache.

    Without a cache, `positions` is `range(length)`. With one, `x` has no length and `positions` is
    its place in the cache. `mask` and `bias` call the keys' positions `memory_<length>`; the
    options are those of `attention`. Variables: `q/kernel`, `k/kernel`, `v/kernel`, `o/kernel`.
    """
    if cache is None and len(require_tensor(positions, "positions").shape) != 1:
        raise Error(f"without a cache, positions must be range(length), not {positions.shape}.")
    shared = _key_heads(heads, kv_heads, require_tensor(x).shape)
    with layer_scope(name, "self_attention"):
        q, k, v = (
            _project(x, heads, kv, "q"),
            _project(x, shared, kv, "k"),
            _project(x, shared, kv, "v"),
        )
        if use_rotary:
            q, k = rotary(q, positions, kv), rotary(k, positions, kv)
        if cache is None:
            length = x.shape[positions.shape[0]]
            memory = memory_dim_for(length, q.shape)
            k, v = (rename_dimension(each, length, memory) for each in (k, v))
            options["causal_dim"] = length if causal else None
        else:
            cache = cache.updated(positions, k, v)
            k, v, memory = cache.keys, cache.values, cache.memory_dim
            written = creation.range(memory) <= positions
            mask = written if mask is None else mask & written
        return _attend(q, k, v, memory, shared, x.shape[-1], mask=mask, **options), cache


def cross_attention(
    x: Tensor,
    memory: Tensor,
    memory_dim: DimLike,
    heads: Dimension,
    kv: Dimension,
    name: str | None = None,
    *,
    kv_heads: int | None = None,
    **options: Any,
) -> Tensor:
    """Multi-head attention from `x` to `memory`, each with its channels last.

    The variables and options are those of `self_attention`.
    """
    length = require_tensor(memory).shape[memory_dim]
    shared = _key_heads(heads, kv_heads, require_tensor(x).shape)
    with layer_scope(name, "cross_attention"):
        k, v = (_project(memory, shared, kv, each) for each in "kv")
        return _attend(_project(x, heads, kv, "q"), k, v, length, shared, x.shape[-1], **options)
