"""Turns a stretch of local work into an XLA-compiled TensorFlow function."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from namedmesh.lowering.program import Instruction, Local, Loop, Value
from namedmesh.lowering.schedule import Stretch


@dataclass(frozen=True)
class _ByStructure:
    structure: Any
    stretch: Stretch = field(compare=False)


def compiled(stretch: Stretch) -> Any:
    """A function from the stretch's inputs, then its variables' handles, to its outputs."""
    return _compile(_ByStructure(stretch.structure(), stretch))


@functools.lru_cache(maxsize=512)
def _compile(key: _ByStructure) -> Any:
    stretch = key.stretch

    def local_work(*arguments: tf.Tensor) -> list[tf.Tensor]:
        values = dict(zip(stretch.inputs, arguments, strict=False))
        handles = dict(zip(stretch.updates, arguments[len(stretch.inputs) :], strict=True))
        for old, handle in handles.items():
            values[old] = tf.raw_ops.ReadVariableOp(resource=handle, dtype=old.dtype)
            values[old].set_shape(old.sizes)
        _interpret(stretch.instructions, values)
        for old, new in stretch.updates.items():
            tf.raw_ops.AssignVariableOp(resource=handles[old], value=values[new])
        return [values[y] for y in stretch.outputs]

    specs = [tf.TensorSpec(x.sizes, x.dtype) for x in stretch.inputs]
    specs += [tf.TensorSpec((), tf.resource)] * len(stretch.updates)
    with tf.init_scope(), tf.device(None):
        return tf.function(local_work, jit_compile=True, autograph=False).get_concrete_function(
            *specs
        )


def _interpret(instructions: Iterable[Instruction], values: dict[Value, tf.Tensor]) -> None:
    for each in instructions:
        inputs = [values[x] for x in each.inputs]
        if isinstance(each, Local):
            result = each.kernel(*inputs, **dict(each.params))
            results = [result] if len(each.outputs) == 1 else result
        else:
            assert isinstance(each, Loop)
            results = _while(each, inputs, values)
        for y, result in zip(each.outputs, results, strict=True):
            assert result.dtype == y.dtype and result.shape.is_compatible_with(y.sizes), each
            result.set_shape(y.sizes)
            values[y] = result


def _while(loop: Loop, inputs: Sequence[tf.Tensor], outer: dict[Value, tf.Tensor]) -> Any:
    def body(*carried: tf.Tensor) -> list[tf.Tensor]:
        values = outer | dict(zip(loop.body.parameters, carried, strict=True))
        _interpret(loop.body.instructions, values)
        return [values[y] for y in loop.body.results]

    return tf.while_loop(lambda go_on, *_: go_on, body, list(inputs[: len(loop.outputs)]))
