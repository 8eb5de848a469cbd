"""What decoding returns."""

from __future__ import annotations

from typing import Any, NamedTuple

from namedmesh.core.tensor import Tensor


class Decoded(NamedTuple):
    """Hypotheses [batch..., (beam)]. The fields from `logits` on are None unless asked for.

    `ids` [..., length] has no start token or prompt, has the end token, and then padding.
    `log_probs` [..., length] are those of the distribution that each token was chosen from, and
    `logits` [..., length, vocab] the model's own. Both are zero after the end.
    """

    ids: Tensor
    scores: Tensor
    lengths: Tensor
    finished: Tensor
    log_probs: Tensor
    logits: Any = None
    state: Any = None
    first_state: Any = None
    step_ids: Any = None
    parent_ids: Any = None
