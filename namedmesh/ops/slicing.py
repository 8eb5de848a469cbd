"""Parts of one dimension. Where it is split, only the elements that change hands move."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

from namedmesh.core.builder import Builder
from namedmesh.core.dimensions import DimLike, is_integer, name_of, union
from namedmesh.core.errors import Error
from namedmesh.core.graph import Node, apply, require_tensor
from namedmesh.core.op import Op
from namedmesh.core.primitives import broadcast, operands, where
from namedmesh.core.sharding import Sharded, Splits
from namedmesh.core.tensor import Tensor
from namedmesh.core.windows import window
from namedmesh.ops import creation
from namedmesh.ops.gather import checked_indices, gather


@dataclass(frozen=True)
class SetAt(Op):
    """Inputs: the tensor, the new entry without the dimension `name`, and a scalar index."""

    name: str

    def compute(self, b: Builder, out: Tensor, splits: Splits, *xs: Sharded) -> Sharded:
        x, entry, index = xs
        if self.name in splits or b.platform == "eager":
            is_at = b.map(tf.equal, b.indices(out.shape[self.name], splits), index, dtype=tf.bool)
            return b.map(tf.where, is_at, entry, x, dtype=x.dtype)
        inputs = [x, b.transposed(entry, x.shape - self.name), index]
        return b.emit(_set_at, inputs, x.shape, splits, axis=x.axis(self.name))

    def gradient(self, node: Node, index: int, dy: Tensor) -> Tensor:
        at = node.inputs[2]
        return gather(dy, at, self.name) if index else set_at(dy, at, self.name, 0)


def _set_at(x: tf.Tensor, entry: tf.Tensor, index: tf.Tensor, axis: int) -> tf.Tensor:
    begin = tf.stack([index if each == axis else 0 for each in range(x.shape.rank)])
    return xla.dynamic_update_slice(x, tf.expand_dims(entry, axis), begin)


def set_at(x: Tensor, index: Tensor | int, dim: DimLike, value: Tensor | float) -> Tensor:
    """`x` with `value` at `index` along `dim`. With a scalar index, a loop does this in place."""
    dim = require_tensor(x).shape[dim]
    x, value = operands(x, value)
    entry, index = broadcast(value, x.shape - dim), checked_indices(index, dim)
    if index.shape:
        return broadcast(
            where(broadcast(index, entry.shape) == creation.range(dim), entry, x), x.shape
        )
    return apply(SetAt(dim.name), [x, entry, index], x.shape, x.dtype)


def _require_integers(**values: int) -> None:
    for name, value in values.items():
        if not is_integer(value):
            raise Error(f"{name} must be a Python integer, not {value!r}.")


def slice(x: Tensor, begin: int, size: int, dim: DimLike) -> Tensor:
    """`size` elements of `dim` from `begin` on."""
    dim = require_tensor(x).shape[dim]
    _require_integers(begin=begin, size=size)
    if begin < 0 or size < 1 or begin + size > dim.size:
        raise Error(f"{size} elements from {begin} on do not lie inside {dim}.")
    return window(x, dim.resized(size), int(begin))


def pad(x: Tensor, paddings: Sequence[int], dim: DimLike) -> Tensor:
    """`x` with `paddings` = (before, after) zeros at the ends of `dim`."""
    dim = require_tensor(x).shape[dim]
    before, after = paddings
    _require_integers(before=before, after=after)
    if min(paddings) < 0:
        raise Error(f"paddings cannot be negative, as in {paddings}. Use slice.")
    return window(x, dim.resized(before + dim.size + after), -int(before))


def shift(x: Tensor, offset: int, dim: DimLike, wrap: bool = False) -> Tensor:
    """Moves elements `offset` places up along `dim`. Zeros come in, unless `wrap`."""
    dim = require_tensor(x).shape[dim]
    _require_integers(offset=offset)
    offset = int(offset % dim.size if wrap else max(-dim.size, min(offset, dim.size)))
    moved = window(x, dim, -offset)
    if not wrap or not offset:
        return moved
    return where(creation.range(dim) < offset, window(x, dim, dim.size - offset), moved)


def concat(xs: Sequence[Tensor], dim: DimLike) -> Tensor:
    """Joins tensors along the dimension of this name. Their other dimensions broadcast."""
    if not isinstance(xs, list | tuple) or not xs:
        raise Error('takes a list of tensors, as in concat([x, y], "length").')
    name, xs = name_of(dim), operands(*map(require_tensor, xs))
    joined = xs[0].shape[name].resized(sum(x.shape[name].size for x in xs))
    shape = union([x.shape.replace(name, [joined]) for x in xs])
    result, start = window(xs[0], joined, 0), xs[0].shape[name].size
    for x in xs[1:]:
        result = where(creation.range(joined) < start, result, window(x, joined, -start))
        start += x.shape[name].size
    return broadcast(result, shape)
