"""An estimate of one processor's peak memory, from the lifetimes of values in a schedule."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from namedmesh.lowering.program import Block, Instruction, Local, Loop, Program, Value
from namedmesh.lowering.schedule import Stage, Stretch, schedule


def peak_bytes(program: Program) -> int:
    """Arguments and variables, plus the most that is alive at once beside them."""
    resident = sum(x.bytes for x in (*program.arguments, *program.variables.values()))
    return resident + _peak(schedule(program.block, program.updates_by_value()), program.outputs)


def _peak(stages: Sequence[Stage], results: Collection[Value]) -> int:
    timeline: list[tuple[Iterable[Value], Iterable[Value], int]] = []
    for step in (step for stage in stages for step in stage):
        if isinstance(step, Stretch):
            timeline += _fused(step)
            # A stretch cannot free its arguments before it ends.
            timeline.append((step.inputs, (), 0))
        else:
            timeline.append((step.inputs, step.outputs, _scratch(step)))
    last_use = {x: time for time, (inputs, _, _) in enumerate(timeline) for x in inputs}
    last_use.update(dict.fromkeys(results, len(timeline)))
    freed: dict[int, int] = defaultdict(int)
    alive = peak = 0
    for time, (_, outputs, scratch) in enumerate(timeline):
        for y in outputs:
            alive += y.bytes
            freed[last_use.get(y, time)] += y.bytes
        peak = max(peak, alive + scratch)
        alive -= freed[time]
    return peak


def _fused(stretch: Stretch) -> list[tuple[Iterable[Value], Iterable[Value], int]]:
    """Elementwise results that feed only elementwise work, or a variable, get no buffer."""
    buffered = set(stretch.outputs)
    for each in stretch.instructions:
        if not (isinstance(each, Local) and each.fusible):
            buffered.update(each.inputs, each.outputs)
    sources: dict[Value, set[Value]] = {}
    timeline: list[tuple[Iterable[Value], Iterable[Value], int]] = []
    for each in stretch.instructions:
        inputs = {source for x in each.inputs for source in sources.get(x, [x])}
        outputs = [y for y in each.outputs if y in buffered]
        if not outputs:
            sources[each.outputs[0]] = inputs
        timeline.append((inputs, outputs, _scratch(each)))
    return timeline


def _scratch(instruction: Instruction) -> int:
    if not isinstance(instruction, Loop):
        return 0
    body: Block = instruction.body
    return _peak(schedule(body), body.results)
