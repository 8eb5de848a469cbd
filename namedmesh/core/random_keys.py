"""The 64-bit keys from which random draws are hashed."""

from __future__ import annotations

import hashlib

import numpy as np
import tensorflow as tf

from namedmesh.core.dimensions import Shape
from namedmesh.core.graph import current_graph
from namedmesh.core.tensor import Tensor, tensor


def key(*parts: int | str) -> np.uint64:
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return np.uint64(int.from_bytes(digest, "little"))


def call_keys(seed: int, function: str, count: int) -> dict[str, np.uint64]:
    """For one call: the key of its ordinary draws, and of those that are given a `seed=`."""
    return {"call": key(seed, "call", function, count), "seed": key(seed, "seed")}


def variable_keys(seed: int, name: str) -> dict[str, np.uint64]:
    return {"call": key(seed, "variable", name), "seed": key(seed, "seed")}


def next_draw(stream: str) -> tuple[Tensor, int]:
    """The key of the stream "call" or "seed", and the number of the next draw from it."""
    root = current_graph().root
    if stream not in root.random_keys:
        root.random_keys[stream] = (
            tensor(call_keys(0, "", 0)[stream])
            if root.eager
            else root.placeholder(Shape(), tf.uint64)
        )
    draw = root.draws[stream]
    # Eager code has no calls to count from, so there a seed always gives its first draw.
    if stream == "call" or not root.eager:
        root.draws[stream] += 1
    return root.random_keys[stream], draw
