"""Attention as one op. With the length split, keys and values pass round a ring."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from namedmesh.core.arithmetic import log
from namedmesh.core.autodiff import gradients
from namedmesh.core.dimensions import Dimension, union
from namedmesh.core.lookup import gathered
from namedmesh.core.planned import ChooseSplits, planned
from namedmesh.core.primitives import arange, cast, constant, identity, reduce_sum, where, widened
from namedmesh.core.tensor import Tensor
from namedmesh.ops.control_flow import scan
from namedmesh.ops.custom import custom_gradient
from namedmesh.ops.einsum import einsum
from namedmesh.ops.elementwise import exp, is_finite, maximum
from namedmesh.ops.reductions import reduce_max, softmax
from namedmesh.ops.slicing import from_blocks, in_blocks, shift


class Operands(NamedTuple):
    """`q` is scaled already. `kept` multiplies the weights, for dropout."""

    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None
    mask: Tensor | None
    kept: Tensor | None

    def mapped(self, fn: Callable[[Tensor], Tensor]) -> Operands:
        return Operands._make(None if x is None else fn(x) for x in self)


def _scores(x: Operands, key: Dimension, memory: Dimension) -> Tensor:
    # The order that a batched matmul gives: what both have, then queries, then memory.
    shared = (x.q.shape & x.k.shape) - key
    order = shared + (union([x.q.shape, x.k.shape]) - key - shared - memory) + memory
    scores = einsum([x.q, widened(x.k)], order)
    return scores if x.bias is None else scores + cast(x.bias, scores.dtype)


def _mixed(weights: Tensor, x: Operands, memory: Dimension) -> Tensor:
    weights = weights if x.kept is None else weights * x.kept
    every = union([weights.shape, x.v.shape]) - memory
    return einsum([cast(weights, x.v.dtype), x.v], (x.q.shape & every) + (every - x.q.shape))


def attend(x: Operands, key: Dimension, memory: Dimension, causal: Dimension | None) -> Tensor:
    present = [each is not None for each in x]

    def plan(choose_splits: ChooseSplits, *tensors: Tensor) -> Tensor:
        remaining = iter(tensors)
        x = Operands._make(next(remaining) if here else None for here in present)
        own, together = (
            choose_splits(x.k.shape).get(memory.name),
            choose_splits(union([x.q.shape, x.k.shape])),
        )
        for length in x.q.shape - x.k.shape:
            if own and length.name in together and together[length.name].axes == own.axes:
                return _Ring.over(x, own.parts, length, memory, key, causal).attend(x)
        visible = x.mask
        if causal is not None:
            visible = (arange(causal) >= arange(memory)) & (True if visible is None else visible)
        return _mixed(softmax(_scores(x, key, memory), memory, visible), x, memory)

    pairs = union([each.shape for each in (x.q, x.k, *x[3:]) if each is not None]) - key
    every = union([pairs, x.v.shape]) - memory
    shape = (x.q.shape & every) + (every - x.q.shape)
    return planned(plan, [each for each in x if each is not None], shape, x.v.dtype)


@dataclass(frozen=True)
class _Ring:
    """At hop h, the queries of block i meet the keys of block i - h."""

    length: Dimension
    memory: Dimension
    key: Dimension
    causal: Dimension | None
    blocks: Dimension
    sources: Dimension
    queries: Dimension
    keys: Dimension

    @staticmethod
    def over(
        x: Operands,
        parts: int,
        length: Dimension,
        memory: Dimension,
        key: Dimension,
        causal: Dimension | None,
    ) -> _Ring:
        fresh = union([each.shape for each in x if each is not None]).fresh
        blocks = length.derive(fresh("ring_blocks"), parts)
        queries, keys = (
            Dimension(fresh(f"{dim.name}_in_block"), -(-dim.size // parts))
            for dim in (length, memory)
        )
        return _Ring(
            length,
            memory,
            key,
            causal,
            blocks,
            Dimension(fresh("ring_sources"), parts),
            queries,
            keys,
        )

    def attend(self, x: Operands) -> Tensor:
        def cut(each: Tensor, keys_along: Dimension) -> Tensor:
            if self.length in each.shape:
                each = in_blocks(each, self.length, self.blocks, self.queries)
            return (
                in_blocks(each, self.memory, keys_along, self.keys)
                if self.memory in each.shape
                else each
            )

        k, v = (cut(each, self.blocks) for each in (x.k, x.v))
        x = x.mapped(lambda each: cut(each, self.sources))._replace(k=k, v=widened(v))

        @custom_gradient
        def both_ways(*sources: Any) -> tuple[Tensor, Callable[[Tensor], list[Tensor]]]:
            own = Operands(*sources, x.mask, x.kept)  # type: ignore[call-arg]
            y, log_total = self._forward(own)
            return y, lambda dy: self._backward(
                own, log_total, reduce_sum(y * dy, y.shape - log_total.shape), dy
            )

        return cast(from_blocks(both_ways(*x[:4]), self.blocks, self.queries, self.length), v.dtype)

    def _meeting(self, x: Operands, hop: Tensor) -> tuple[Tensor, Operands]:
        """The scores at this hop, and the operands cut down to it."""
        source = arange(self.blocks) - hop
        source = where(source < 0, source + self.blocks.size, source)
        x = x.mapped(
            lambda each: (
                gathered(each, [source], [self.sources.name])
                if self.sources in each.shape
                else each
            )
        )
        positions = source * self.keys.size + arange(self.keys)
        visible = positions < self.memory.size
        if self.causal == self.length:
            visible &= positions <= arange(self.blocks) * self.queries.size + arange(self.queries)
        elif self.causal is not None:
            visible &= positions <= arange(self.causal)
        if x.mask is not None:
            visible &= x.mask
        return where(visible, _scores(x, self.key, self.keys), -math.inf), x

    def _passed_on(self, *xs: Tensor) -> list[Tensor]:
        return [shift(each, 1, self.blocks, wrap=True) for each in xs]

    def _forward(self, x: Operands) -> tuple[Tensor, Tensor]:
        """A softmax kept up to date: its largest score, its denominator and its numerator."""
        scores, first = self._meeting(x, constant(0))
        rows, like = scores.shape - self.keys, _mixed(scores, first, self.keys)

        def hop(carry: list[Tensor], number: Tensor) -> tuple[list[Tensor], None]:
            top, total, y, k, v = carry
            scores, met = self._meeting(x._replace(k=k, v=v), number)
            new_top = maximum(top, reduce_max(scores, self.keys))
            base = where(is_finite(new_top), new_top, 0)
            powers, fading = exp(scores - base), exp(top - base)
            total = total * fading + reduce_sum(powers, self.keys)
            return [
                new_top,
                total,
                y * fading + _mixed(powers, met, self.keys),
                *self._passed_on(k, v),
            ], None

        start = [
            constant(value, shape, scores.dtype)
            for value, shape in [(-math.inf, rows), (0, rows), (0, like.shape)]
        ]
        (top, total, y, _, _), _ = scan(hop, [*start, x.k, x.v], arange(self.sources), self.sources)
        seen = total > 0
        total = where(seen, total, 1)
        return y / total, where(seen, top, 0) + log(total)

    def _backward(
        self, x: Operands, log_total: Tensor, expected: Tensor, dy: Tensor
    ) -> list[Tensor]:
        """The gradients of keys and values travel with them, and are home after the last hop."""
        count = 3 if x.bias is None else 4

        def hop(carry: list[Tensor], number: Tensor) -> tuple[list[Tensor], None]:
            k, v, *sums = carry
            own = x._replace(k=k, v=v).mapped(identity)
            scores, met = self._meeting(own, number)
            weights = exp(scores - log_total)
            gain = reduce_sum(_mixed(weights, met, self.keys) * dy) - reduce_sum(weights * expected)
            sources: Any = own[:count]
            dq, dk, dv, *dbias = (
                a + b for a, b in zip(sums, gradients(gain, sources), strict=True)
            )
            k, v, dk, dv = self._passed_on(k, v, dk, dv)
            return [k, v, dq, dk, dv, *dbias], None

        zeros = [constant(0, each.shape, each.dtype) for each in x[:count] if each is not None]
        return list(scan(hop, [x.k, x.v, *zeros], arange(self.sources), self.sources)[0][2:])
