"""Lookups by index, and their transposes. An index out of range fails the call."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import tensorflow as tf

from namedmesh.core.builder import Builder
from namedmesh.core.dimensions import Dimension, DimLike, Shape, union
from namedmesh.core.dtypes import DTypeLike, require
from namedmesh.core.graph import Node, apply, require_tensor
from namedmesh.core.op import Op
from namedmesh.core.primitives import broadcast, cast, operands, renamed, where, widened
from namedmesh.core.reducers import ANY, SUM, zero
from namedmesh.core.sharding import Sharded, Splits, local_sizes, partial_over
from namedmesh.core.tensor import Tensor
from namedmesh.core.windows import within
from namedmesh.ops import creation


@dataclass(frozen=True)
class CheckedIndices(Op):
    """The indices as int32, once each is known to leave `span` elements inside `dim`."""

    dim: Dimension
    span: int

    def compute(self, b: Builder, out: Tensor, splits: Splits, *xs: Sharded) -> Sharded:
        last = self.dim.size - self.span
        outside = b.map(_outside, xs[0], dtype=tf.bool, last=last)
        b.check(
            outside, xs[0], f"index {{}} is out of range for {self.dim}: it must be 0 to {last}."
        )
        return b.map(_to_int32, xs[0], dtype=tf.int32)


@dataclass(frozen=True)
class Gather(Op):
    name: str

    def compute(self, b: Builder, out: Tensor, splits: Splits, *xs: Sharded) -> Sharded:
        table, indices = xs
        dim = table.shape[self.name]
        shared = table.shape & indices.shape
        before = table.shape[: table.axis(self.name)] - shared
        after = table.shape[table.axis(self.name) + 1 :] - shared
        own = indices.shape - shared
        local, is_here = _local_indices(b, b.transposed(indices, shared + own), dim, splits)
        inputs = [b.transposed(table, shared + before + dim + after), local]
        shape, axis = shared + before + own + after, len(shared) + len(before)
        rows = b.emit(tf.gather, inputs, shape, splits, axis=axis, batch_dims=len(shared))
        if self.name not in splits:
            return rows
        rows = b.select(is_here, rows, zero(rows.dtype))
        partial = partial_over(Shape(dim), splits, ANY if rows.dtype.is_bool else SUM)
        return Sharded(rows.value, rows.shape, rows.dtype, rows.splits, partial)

    def gradient(self, node: Node, index: int, dy: Tensor) -> Tensor:
        table, indices = node.inputs
        return scattered(dy, indices, table.shape[self.name], table.shape)


@dataclass(frozen=True)
class ScatterAdd(Op):
    """The transpose of Gather: sums over the dimensions of the indices that the output lacks."""

    name: str

    def compute(self, b: Builder, out: Tensor, splits: Splits, *xs: Sharded) -> Sharded:
        rows, indices = xs
        dim, shared = out.shape[self.name], out.shape & indices.shape
        own, rest = indices.shape - shared, out.shape - shared - self.name
        local, is_here = _local_indices(b, b.transposed(indices, shared + own), dim, splits)
        # A negative segment is dropped.
        local = b.masked(b.select(is_here, local, -1), own, -1)
        shape = shared + dim + rest
        counts = tuple(math.prod(local_sizes(dims, splits)) for dims in (shared, [dim], rest))
        inputs = [b.transposed(rows, shared + own + rest), local]
        partial = partial_over(own, splits, SUM)
        result = local_sizes(shape, splits)
        return b.emit(
            _scatter_add, inputs, shape, splits, None, partial, counts=counts, result=result
        )

    def gradient(self, node: Node, index: int, dy: Tensor) -> Tensor:
        return _gathered(dy, node.inputs[1], self.name)


def _local_indices(
    b: Builder, indices: Sharded, dim: Dimension, splits: Splits
) -> Sequence[Sharded]:
    """Indices into this processor's slice, safe to use, and which of them really fall in it."""
    (size,) = local_sizes([dim], splits)
    if dim.name in splits:
        indices = b.map(tf.subtract, indices, b.offset(splits[dim.name]))
    is_here = b.map(within, indices, dtype=tf.bool, low=0, high=size)
    return b.select(is_here, indices, 0), is_here


def _outside(indices: tf.Tensor, last: int) -> tf.Tensor:
    return ~within(tf.cast(indices, tf.int64), 0, last + 1)


def _to_int32(x: tf.Tensor) -> tf.Tensor:
    return tf.cast(x, tf.int32)


def _scatter_add(
    rows: tf.Tensor, indices: tf.Tensor, counts: tuple[int, int, int], result: tuple[int, ...]
) -> tf.Tensor:
    tables, size, width = counts
    wide = tf.int32 if tables * size <= tf.int32.max else tf.int64
    indices = tf.cast(tf.reshape(indices, [tables, -1]), wide)
    segments = tf.where(
        indices < 0, indices, indices + size * tf.range(tables, dtype=wide)[:, None]
    )
    flat = tf.reshape(rows, [-1, width]), tf.reshape(segments, [-1])
    return tf.reshape(tf.math.unsorted_segment_sum(*flat, tables * size), result)


def checked_indices(indices: Tensor | int, dim: Dimension, span: int = 1) -> Tensor:
    (indices,) = operands(indices)
    require("integer", indices)
    return apply(CheckedIndices(dim, span), [indices], indices.shape, tf.int32)


def _gathered(weights: Tensor, indices: Tensor, name: str) -> Tensor:
    shape = weights.shape.replace(name, indices.shape - weights.shape)
    return apply(Gather(name), [weights, indices], shape, weights.dtype)


def scattered(rows: Tensor, indices: Tensor, dim: Dimension, shape: Shape) -> Tensor:
    """A tensor of `shape` with `rows` added in at `indices` along `dim`."""
    if not indices.shape - shape:
        # With one index for each row nothing is summed, and a select fuses with what follows.
        return broadcast(where(indices == creation.range(dim), rows, 0), shape)
    wide = widened(rows)
    return cast(apply(ScatterAdd(dim.name), [wide, indices], shape, wide.dtype), rows.dtype)


def gather(weights: Tensor, indices: Tensor | int, dim: DimLike) -> Tensor:
    """The entries of `weights` at `indices` along `dim`.

    Dimensions that both operands have are matched. The indices' others stand where `dim` was.
    """
    dim = require_tensor(weights).shape[dim]
    indices = checked_indices(indices, dim)
    if dim.name not in indices.shape:
        union([weights.shape, indices.shape])
        return _gathered(weights, indices, dim.name)
    # The indices run along a dimension of the same name, as in a permutation.
    source = dim.derive(union([weights.shape - dim, indices.shape]).fresh(f"{dim.name}_source"))
    return _gathered(renamed(weights, weights.shape.replace(dim, [source])), indices, source.name)


def one_hot(indices: Tensor, dim: Dimension, dtype: DTypeLike = "float32") -> Tensor:
    """1 at each index along the new last dimension `dim`, and 0 elsewhere."""
    shape = require_tensor(indices).shape + [dim]
    hits = checked_indices(indices, dim) == creation.range(dim)
    return cast(broadcast(hits, shape), dtype)
