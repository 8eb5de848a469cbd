"""Optimizers, the update rules that they chain, and learning-rate schedules."""

from namedmesh.optimizers.optimizer import SGD, AdamW, Optimizer
from namedmesh.optimizers.rules import (
    add_weight_decay,
    clip_by_global_norm,
    global_norm,
    scale_by_adam,
    with_momentum,
)
from namedmesh.optimizers.schedules import warmup_cosine, warmup_linear

__all__ = [
    "SGD",
    "AdamW",
    "Optimizer",
    "add_weight_decay",
    "clip_by_global_norm",
    "global_norm",
    "scale_by_adam",
    "warmup_cosine",
    "warmup_linear",
    "with_momentum",
]
