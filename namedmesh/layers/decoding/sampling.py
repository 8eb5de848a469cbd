"""Sampling and greedy decoding."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from namedmesh.core.arithmetic import log
from namedmesh.core.dimensions import Dimension, Shape
from namedmesh.core.dtypes import require
from namedmesh.core.errors import Error
from namedmesh.core.graph import require_tensor
from namedmesh.core.primitives import broadcast, cast, constant, where
from namedmesh.core.tensor import Tensor
from namedmesh.layers.decoding.filters import top_k_filter, top_p_filter
from namedmesh.ops import creation
from namedmesh.ops.control_flow import while_loop
from namedmesh.ops.dynamic import set_at
from namedmesh.ops.gather import gather
from namedmesh.ops.ordering import argmax
from namedmesh.ops.random import Seed, open_uniform
from namedmesh.ops.reductions import log_softmax, reduce_any

# (step, latest tokens, state) -> (logits, state)
StepFn: TypeAlias = Callable[[Tensor, Tensor, Any], tuple[Tensor, Any]]


class Decoded(NamedTuple):
    """`ids` [batch..., length] has no start token, has the end token, and then padding.

    `scores` sum the model's own log-probabilities. `log_probs` [batch..., length] are those of
    the tempered, filtered distribution that each token was drawn from.
    """

    ids: Tensor
    scores: Tensor
    lengths: Tensor
    finished: Tensor
    log_probs: Tensor


def sample(
    step_fn: StepFn,
    start_ids: Tensor,
    state: Any = None,
    *,
    length_dim: Dimension,
    eos_id: int | None,
    pad_id: int = 0,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor | None = None,
    top_p: float | Tensor | None = None,
    seed: Seed = None,
) -> Decoded:
    """Draws tokens until every row has given `eos_id` or `length_dim` is full.

    Each step divides by the temperature (0 is greedy), then applies top-k, then top-p. The
    settings may be tensors. With a per-row `seed`, a row's result depends on no other row.
    """
    require("integer", require_tensor(start_ids, "start_ids"))
    if not isinstance(temperature, Tensor) and not 0 <= temperature < math.inf:
        raise Error(f"the temperature must be 0 or more, not {temperature!r}.")
    rows, places = start_ids.shape, start_ids.shape + length_dim

    def choose(logits: Tensor, vocab: Dimension) -> tuple[Tensor, Tensor]:
        if not isinstance(temperature, Tensor) and temperature == 0:
            heat = None
        else:
            heat = (
                cast(temperature, "float32")
                if isinstance(temperature, Tensor)
                else constant(float(temperature))
            )
            logits /= where(heat > 0, heat, 1)
        if top_k is not None:
            logits = top_k_filter(logits, vocab, top_k)
        if top_p is not None:
            logits = top_p_filter(logits, vocab, top_p)
        if heat is None:
            return argmax(logits, vocab), creation.zeros(rows)
        gumbel = -log(-log(open_uniform(rows + vocab, logits.dtype, seed)))
        tokens = argmax(logits + where(heat > 0, gumbel, 0), vocab)
        return tokens, where(heat > 0, gather(log_softmax(logits, vocab), tokens, vocab), 0)

    def goes_on(step: Tensor, tokens: Tensor, state: Any, so_far: Decoded) -> Tensor:
        return constant(True) if eos_id is None else reduce_any(~so_far.finished)

    def extend(step: Tensor, tokens: Tensor, state: Any, so_far: Decoded) -> tuple[Any, ...]:
        logits, state = step_fn(step, tokens, state)
        vocab = _vocab_dim(require_tensor(logits, "the logits"), rows)
        log_probs = log_softmax(broadcast(cast(logits, "float32"), rows + vocab), vocab)
        chosen, drawn_log_prob = choose(log_probs, vocab)
        live = ~so_far.finished
        so_far = Decoded(
            set_at(so_far.ids, step, length_dim, where(live, chosen, pad_id)),
            so_far.scores + where(live, gather(log_probs, chosen, vocab), 0),
            so_far.lengths + cast(live, "int32"),
            so_far.finished if eos_id is None else so_far.finished | (chosen == eos_id),
            set_at(so_far.log_probs, step, length_dim, where(live, drawn_log_prob, 0)),
        )
        # An ended row is fed its end token again: the padding may be no token of the model's.
        return step + 1, where(live, cast(chosen, tokens.dtype), tokens), state, so_far

    nothing = Decoded(
        constant(pad_id, places, "int32"),
        creation.zeros(rows),
        creation.zeros(rows, "int32"),
        creation.zeros(rows, "bool"),
        creation.zeros(places),
    )
    result: Decoded = while_loop(goes_on, extend, [0, start_ids, state, nothing], length_dim.size)[
        -1
    ]
    return result


def greedy_decode(
    step_fn: StepFn,
    start_ids: Tensor,
    state: Any = None,
    *,
    length_dim: Dimension,
    eos_id: int | None,
    pad_id: int = 0,
) -> Decoded:
    """`sample` with the most likely token at every step."""
    return sample(
        step_fn,
        start_ids,
        state,
        length_dim=length_dim,
        eos_id=eos_id,
        pad_id=pad_id,
        temperature=0,
    )


def _vocab_dim(logits: Tensor, rows: Shape) -> Dimension:
    extra = logits.shape - rows
    if len(extra) != 1:
        raise Error(
            f"the logits {logits.shape} must have one dimension that the tokens {rows} lack."
        )
    return extra[0]
