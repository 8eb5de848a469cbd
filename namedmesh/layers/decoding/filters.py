"""Filters that set all but the best logits to minus infinity. Ties go to the lower id."""

from __future__ import annotations

import math

from namedmesh.core.dimensions import Dimension, DimLike
from namedmesh.core.graph import require_tensor
from namedmesh.core.primitives import cast, reduce_sum, stop_gradient, where, widened
from namedmesh.core.tensor import Tensor
from namedmesh.layers.decoding.settings import count_setting, real_setting
from namedmesh.ops import creation, ordering
from namedmesh.ops.elementwise import maximum, minimum
from namedmesh.ops.gather import gather
from namedmesh.ops.reductions import softmax


def filtered(
    logits: Tensor, vocab: Dimension, k: int | Tensor | None, p: float | Tensor | None
) -> Tensor:
    """Top-k, then top-p on the renormalised rest. With a Python `k`, only k tokens are ranked."""
    k = vocab.size if k is None else count_setting("top_k", k, 1, optional=True)
    p = 1.0 if p is None else real_setting("top_p", p, 0, exclusive=True)
    by_count = isinstance(k, Tensor) or k < vocab.size
    by_mass = isinstance(p, Tensor) or p < 1
    if not (by_count or by_mass):
        return logits
    ranked = vocab.size if isinstance(k, Tensor) else min(k, vocab.size)
    rank = Dimension(logits.shape.fresh("token_rank"), ranked)
    values, ids = ordering.top_k(stop_gradient(logits), vocab, rank)
    kept = creation.range(rank) < k
    if by_mass:
        masses = softmax(where(kept, widened(values), -math.inf), rank)
        p = cast(p, masses.dtype) if isinstance(p, Tensor) else p
        kept &= (ordering.cumsum(masses, rank, exclusive=True) < p) | (p >= 1)
    last = minimum(maximum(reduce_sum(cast(kept, "int32"), rank), 1), rank.size) - 1
    edge, edge_id = gather(values, last, rank), gather(ids, last, rank)
    stays = (logits > edge) | ((logits == edge) & (creation.range(vocab) <= edge_id))
    return where(stays, logits, -math.inf)


def top_k_filter(logits: Tensor, vocab_dim: DimLike, k: int | Tensor | None) -> Tensor:
    """Keeps the `k` best tokens, or all if there are fewer."""
    return filtered(logits, require_tensor(logits).shape[vocab_dim], k, None)


def top_p_filter(logits: Tensor, vocab_dim: DimLike, p: float | Tensor | None) -> Tensor:
    """Keeps the fewest best tokens whose probability reaches `p`, and at least one."""
    return filtered(logits, require_tensor(logits).shape[vocab_dim], None, p)
