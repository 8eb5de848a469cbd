"""Layers and decoding, written in named ops alone. Any of their dimensions may be split."""

from namedmesh.layers.attention import KVCache, attention, causal_attention, self_attention
from namedmesh.layers.decoding.filters import top_k_filter, top_p_filter
from namedmesh.layers.decoding.sampling import Decoded, greedy_decode, sample
from namedmesh.layers.linear import dense, embedding
from namedmesh.layers.losses import softmax_cross_entropy_with_logits
from namedmesh.layers.norms import layer_norm, rms_norm
from namedmesh.layers.positions import rotary

__all__ = [
    "Decoded",
    "KVCache",
    "attention",
    "causal_attention",
    "dense",
    "embedding",
    "greedy_decode",
    "layer_norm",
    "rms_norm",
    "rotary",
    "sample",
    "self_attention",
    "softmax_cross_entropy_with_logits",
    "top_k_filter",
    "top_p_filter",
]
