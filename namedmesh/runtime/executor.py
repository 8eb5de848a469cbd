"""Runs a per-processor program for all the processors of one process."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from namedmesh.core.builder import Uncompiled
from namedmesh.lowering.program import Collective, Local, Loop, Program, Value
from namedmesh.lowering.schedule import Stage, Step, Stretch, schedule
from namedmesh.runtime import stretches
from namedmesh.runtime.collectives import run_collective
from namedmesh.runtime.processors import Processors
from namedmesh.runtime.slices import for_each_twin

# A value's slice on each processor.
PerProcessor = Sequence[Any]


class Packing:
    """Between the slices of some values and one flat list that holds each distinct slice once."""

    def __init__(self, processors: Processors, values: Sequence[Value]) -> None:
        self._sources: list[tuple[int, int]] = []
        self._slots: list[list[int]] = []
        self.specs: list[tf.TensorSpec] = []
        for index, value in enumerate(values):
            twins = processors.twins(value.varies)
            slots = {twin: len(self._sources) + i for i, twin in enumerate(dict.fromkeys(twins))}
            self._sources += [(index, twin) for twin in slots]
            self._slots.append([slots[twin] for twin in twins])
            self.specs += [tf.TensorSpec(value.sizes, value.dtype)] * len(slots)

    def pack(self, values: Sequence[PerProcessor]) -> list[Any]:
        return [values[index][processor] for index, processor in self._sources]

    def unpack(self, flat: Sequence[Any]) -> list[PerProcessor]:
        return [[flat[slot] for slot in slots] for slots in self._slots]


class Executor:
    """Issues a program's TensorFlow ops: at once, or into the `tf.function` being traced."""

    def __init__(
        self, processors: Processors, program: Program, variables: Mapping[str, PerProcessor]
    ) -> None:
        self._processors = processors
        self._program = program
        self._variables = {value: variables[name] for name, value in program.variables.items()}
        self.results = [*program.outputs, *(check.flag for check in program.checks)]

    def run(self, arguments: Sequence[PerProcessor]) -> list[PerProcessor]:
        """The slices of `results`."""
        program, processors = self._program, self._processors
        values = dict(zip(program.arguments, arguments, strict=True))
        values.update(
            {value: self._coordinate(axis) for axis, value in program.coordinates.items()}
        )
        stages = schedule(program.block, program.updates_by_value())
        read = {*self.results, *(x for stage in stages for step in stage for x in step.inputs)}
        for value, variables in self._variables.items():
            if value in read:
                values[value] = read_variable(processors, value.varies, variables)
        self._run_stages(stages, values)
        return [values[y] for y in self.results]

    def _coordinate(self, axis: str) -> PerProcessor:
        at = self._processors.positions((axis,))
        return for_each_twin(self._processors, frozenset([axis]), lambda p: tf.constant(at[p]))

    def _run_stages(self, stages: Sequence[Stage], values: dict[Value, PerProcessor]) -> None:
        # Without this order TensorFlow would gather every weight at the start, and hold them all.
        before: list[Any] = []
        for stage in stages:
            with tf.control_dependencies(before):
                for step in stage:
                    values.update(zip(step.outputs, self._run_step(step, values), strict=True))
            if not tf.executing_eagerly():
                firsts = (values[step.outputs[0]] for step in stage if step.outputs)
                before = [tf.group([x for slices in firsts for x in slices])]

    def _run_step(self, step: Step, values: dict[Value, PerProcessor]) -> Sequence[PerProcessor]:
        inputs = [values[x] for x in step.inputs]
        if isinstance(step, Collective):
            return [run_collective(self._processors, step, inputs[0])]
        if isinstance(step, Loop):
            return self._run_loop(step, inputs, values)
        if isinstance(step, Local):
            return self._run_uncompiled(step, inputs)
        return self._run_stretch(step, inputs)

    def _run_uncompiled(self, step: Local, inputs: Sequence[PerProcessor]) -> list[PerProcessor]:
        def call(p: int) -> Any:
            return stretches.run_local(step, [slices[p] for slices in inputs])

        if isinstance(step.kernel, Uncompiled) and step.kernel.once:
            return [[y] * self._processors.count for y in call(0)]
        return list(
            zip(*for_each_twin(self._processors, step.outputs[0].varies, call), strict=True)
        )

    def _run_stretch(self, stretch: Stretch, inputs: Sequence[PerProcessor]) -> list[PerProcessor]:
        function = stretches.compiled(stretch)

        def call(p: int) -> Any:
            handles = (self._variables[old][p].handle for old in stretch.updates)
            return function(*(slices[p] for slices in inputs), *handles)

        return list(zip(*for_each_twin(self._processors, stretch.varies, call), strict=True))

    def _run_loop(
        self, loop: Loop, inputs: Sequence[PerProcessor], outer: dict[Value, PerProcessor]
    ) -> list[PerProcessor]:
        packing, stages = Packing(self._processors, loop.outputs), schedule(loop.body)

        def body(*carried: tf.Tensor) -> list[tf.Tensor]:
            values = outer | dict(zip(loop.body.parameters, packing.unpack(carried), strict=True))
            self._run_stages(stages, values)
            return packing.pack([values[y] for y in loop.body.results])

        initial = packing.pack(inputs)
        return packing.unpack(
            tf.while_loop(lambda go_on, *_: go_on, body, initial, parallel_iterations=1)
        )


def read_variable(
    processors: Processors, varies: frozenset[str], variables: PerProcessor
) -> list[Any]:
    """A snapshot, at no cost: TensorFlow updates a buffer in place only while nothing shares it."""
    return for_each_twin(processors, varies, lambda p: variables[p].read_value())
