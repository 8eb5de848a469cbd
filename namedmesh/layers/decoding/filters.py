"""Filters that set all but the best logits to minus infinity. Ties go to the lower id."""

from __future__ import annotations

import math

from namedmesh.core.dimensions import Dimension, DimLike, is_integer
from namedmesh.core.errors import Error
from namedmesh.core.graph import require_tensor
from namedmesh.core.primitives import cast, reduce_sum, where, widened
from namedmesh.core.tensor import Tensor
from namedmesh.ops import creation
from namedmesh.ops.elementwise import maximum, minimum
from namedmesh.ops.gather import gather
from namedmesh.ops.ordering import cumsum, top_k
from namedmesh.ops.reductions import softmax


def _ranked(logits: Tensor, vocab: Dimension, count: int) -> tuple[Tensor, Tensor, Dimension]:
    rank = Dimension(logits.shape.fresh("token_rank"), count)
    return *top_k(logits, vocab, rank), rank


def _keep_best(
    logits: Tensor, vocab: Dimension, ranked: tuple[Tensor, Tensor, Dimension], count: Tensor | int
) -> Tensor:
    values, ids, rank = ranked
    last = minimum(maximum(count, 1), rank.size) - 1
    edge, edge_id = gather(values, last, rank), gather(ids, last, rank)
    kept = (logits > edge) | ((logits == edge) & (creation.range(vocab) <= edge_id))
    return where(kept, logits, -math.inf)


def top_k_filter(logits: Tensor, vocab_dim: DimLike, k: int | Tensor) -> Tensor:
    """Keeps the `k` best tokens, or all if there are fewer."""
    vocab = require_tensor(logits).shape[vocab_dim]
    if isinstance(k, Tensor):
        return _keep_best(logits, vocab, _ranked(logits, vocab, vocab.size), cast(k, "int32"))
    if not is_integer(k) or k < 1:
        raise Error(f"top_k must be an integer from 1 up, not {k!r}. None turns it off.")
    return logits if k >= vocab.size else _keep_best(logits, vocab, _ranked(logits, vocab, k), k)


def top_p_filter(logits: Tensor, vocab_dim: DimLike, p: float | Tensor) -> Tensor:
    """Keeps the fewest best tokens whose probability reaches `p`, and at least one."""
    vocab = require_tensor(logits).shape[vocab_dim]
    if not isinstance(p, Tensor):
        if not p > 0:
            raise Error(f"top_p must be above 0, not {p!r}. None turns it off.")
        if p >= 1:
            return logits
    values, _, rank = ranked = _ranked(logits, vocab, vocab.size)
    mass_before = cumsum(softmax(widened(values), rank), rank, exclusive=True)
    p = cast(p, mass_before.dtype) if isinstance(p, Tensor) else p
    needed = (mass_before < p) | (p >= 1)
    return _keep_best(logits, vocab, ranked, reduce_sum(cast(needed, "int32"), rank))
