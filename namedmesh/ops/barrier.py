"""A hint to the compiler."""

from __future__ import annotations

from dataclasses import dataclass

import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

from namedmesh.core.builder import Builder
from namedmesh.core.graph import Node, apply
from namedmesh.core.op import Op
from namedmesh.core.sharding import Sharded, Splits
from namedmesh.core.tensor import Tensor


@dataclass(frozen=True)
class Settle(Op):
    in_order: bool

    def compute(self, b: Builder, out: Tensor, splits: Splits, *xs: Sharded) -> Sharded:
        if b.platform != "CPU":
            return xs[0]
        if not self.in_order:
            return b.materialized(xs[0])
        return b.emit(_settled, [b.transposed(xs[0], out.shape)], out.shape, splits, fusible=True)

    def gradient(self, node: Node, index: int, dy: Tensor) -> Tensor:
        return dy


def _settled(x: tf.Tensor) -> tf.Tensor:
    # With one axis there is no other order in which XLA could choose to keep it.
    return tf.reshape(xla.optimization_barrier(tf.reshape(x, [-1]))[0], x.shape)


def settled(x: Tensor, in_order: bool = False) -> Tensor:
    """`x`, computed once where XLA would redo it inside each user. It may lie in logical order."""
    return apply(Settle(in_order), [x], x.shape, x.dtype)
