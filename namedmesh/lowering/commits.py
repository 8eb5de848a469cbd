"""The values that a call stores in variables: the new ones if every check passed, else the old."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import replace

import tensorflow as tf

from namedmesh.core.builder import CHECK_PASSED
from namedmesh.core.dimensions import Shape
from namedmesh.core.reducers import MAX
from namedmesh.core.sharding import Sharded
from namedmesh.core.tensor import Tensor
from namedmesh.lowering.program import ALL_REDUCE
from namedmesh.lowering.program_builder import ProgramBuilder


class Commits:
    """`olds` maps the last value assigned to each variable to the variable as it is stored."""

    def __init__(self, b: ProgramBuilder, olds: Mapping[Tensor, Sharded]) -> None:
        self._b = b
        self._olds = olds
        # How many checks each value has been made to depend on, and the verdict on so many.
        self._guarded: dict[Tensor, int] = {}
        self._verdicts: dict[int, Sharded] = {}

    def as_read(self, y: Tensor, new: Sharded) -> Sharded:
        """What later ops get for `y`: the stored buffer itself, so that the old one is free to go.

        If they recomputed it from the old value, XLA would have to copy the variable first.
        """
        if y not in self._olds or not y.shape or self._olds[y].splits != new.splits:
            return new
        return self._b.materialized(self.stored(y, new))

    def stored(self, y: Tensor, new: Sharded) -> Sharded:
        b, old = self._b, self._olds[y]
        new = b.transposed(b.reshard(new, old.splits), old.shape)
        count = len(b.frame.checks)
        if self._guarded.get(y, 0) == count:
            return new
        self._guarded[y] = count
        if count not in self._verdicts:
            self._verdicts[count] = self._all_passed()
        return b.transposed(
            b.map(tf.where, self._verdicts[count], new, old, dtype=new.dtype), old.shape
        )

    def _all_passed(self) -> Sharded:
        b = self._b
        flags = [Sharded(check.flag, Shape(), tf.int64, {}) for check in b.frame.checks]
        worst = functools.reduce(lambda x, y: b.map(tf.maximum, x, y), flags)
        axes = tuple(axis for axis in b.layout.mesh_shape.names if axis in worst.value.varies)
        if axes:
            b.location = b.frame.checks[0].location._replace(call="checks")
            worst = replace(worst, value=b.collective(ALL_REDUCE, axes, worst.value, reducer=MAX))
        return b.map(tf.equal, worst, b.constant(CHECK_PASSED, tf.int64), dtype=tf.bool)
