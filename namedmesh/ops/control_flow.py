"""Loops that run on the mesh."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import optree

from namedmesh.core import scopes, variables
from namedmesh.core.builder import Builder
from namedmesh.core.dimensions import is_integer
from namedmesh.core.errors import Error
from namedmesh.core.graph import Graph, Node, apply_many, current_graph
from namedmesh.core.op import Op
from namedmesh.core.primitives import broadcast, constant, operands
from namedmesh.core.sharding import Sharded
from namedmesh.core.tensor import Tensor


@dataclass(frozen=True)
class While(Op):
    """Inputs: what `body` carries, of which the first says to go on, then what it reads."""

    body: Graph
    limit: int | None

    def lower(self, b: Builder, node: Node, inputs: Sequence[Sharded]) -> Sequence[Sharded]:
        carried = zip(inputs, self.body.parameters, strict=False)
        initial = [
            b.transposed(b.reshard(x, b.choose_splits(p.shape)), p.shape) for x, p in carried
        ]
        return b.loop(self.body, initial, self.limit)

    def gradients(
        self, node: Node, dys: Sequence[Tensor | None], wanted: Sequence[bool]
    ) -> Sequence[Tensor | None]:
        raise Error("a compiled while_loop has no gradient. Use a Python loop.", node.location)


def while_loop(
    cond_fn: Callable[..., Tensor],
    body_fn: Callable[..., Any],
    inputs: Sequence[Any],
    max_iterations: int | None = None,
) -> list[Any]:
    """Replaces `inputs` by `body_fn(*inputs)` while `cond_fn(*inputs)` holds, and returns them.

    Each input is a tensor, a number or a nest of them, and keeps its dimensions and type.
    Variables that the body asks for are made once, and what it assigns is carried along.
    """
    if not isinstance(inputs, list | tuple):
        raise Error("inputs is a list of the values that the loop carries.")
    if max_iterations is not None and not (is_integer(max_iterations) and max_iterations >= 0):
        raise Error(f"max_iterations must be a Python integer from 0 up, not {max_iterations!r}.")
    given: Any = list(inputs)
    leaves, structure = optree.tree_flatten(given)
    values = [operands(leaf)[0] for leaf in leaves]

    def goes_on(count: Tensor, values: Sequence[Tensor]) -> Tensor:
        with scopes.reentered():
            (answer,) = operands(cond_fn(*structure.unflatten(values)))
        if answer.shape or not answer.dtype.is_bool:
            raise Error(
                f"the condition must be one boolean, not {answer.dtype.name} {answer.shape}. "
                "Use reduce_any or reduce_all."
            )
        return answer if max_iterations is None else answer & (count < max_iterations)

    def step(body: Graph, count: Tensor, values: Sequence[Tensor]) -> list[Tensor]:
        body.iterations += (count,)
        with body.active():
            with scopes.reentered():
                results = body_fn(*structure.unflatten(values))
            values = _like(values, structure, results)
            return [goes_on(count + 1, values), count + 1, *values]

    outer = current_graph()
    state = [goes_on(constant(0), values), constant(0), *values]
    if outer.eager:
        while state[0]:
            state = step(Graph(outer, eager=True), state[1], state[2:])
    else:
        body = Graph(outer)
        _, count, *carried = [body.parameter(x.shape, x.dtype) for x in state]
        body.results = step(body, count, carried)
        state = _apply_loop(body, state, max_iterations)
    return list(structure.unflatten(state[2:]))


def _like(olds: Sequence[Tensor], structure: optree.PyTreeSpec, results: Any) -> list[Tensor]:
    """The body's results, each checked against the value that it replaces."""
    several = isinstance(results, list | tuple) and len(results) == structure.num_children
    given: Any = list(results) if several else [results]
    news, returned = optree.tree_flatten(given)
    if returned.paths() != structure.paths():
        raise Error(f"the body must return {structure}, not {returned}.")
    checked = []
    for position, (old, new) in enumerate(zip(olds, news, strict=True)):
        new = new if isinstance(new, Tensor) else constant(new, old.shape, old.dtype)
        current_graph().require_visible(new)
        if not new.shape.same_dims(old.shape) or new.dtype != old.dtype:
            raise Error(
                f"carried value {position} enters the body as {old.dtype.name} {old.shape} "
                f"but leaves as {new.dtype.name} {new.shape}. Broadcast or cast its first value."
            )
        checked.append(broadcast(new, old.shape))
    return checked


def _apply_loop(body: Graph, state: Sequence[Tensor], limit: int | None) -> list[Tensor]:
    assigned = [body.root.variables[name] for name in body.assigned]
    for variable in assigned:
        # The body's view of the variable becomes one more value to carry.
        entry = body.entry_values[variable.name]
        assert entry.node is not None
        body.nodes.remove(entry.node)
        entry.node = None
        body.parameters.append(entry)
        body.results.append(body.values[variable.name])
    carried = [*state, *map(variables.read, assigned)]
    inputs = [*carried, *body.free_tensors(body.results)]
    outputs = apply_many(While(body, limit), inputs, [(x.shape, x.dtype) for x in carried])
    for variable, value in zip(assigned, outputs[len(state) :], strict=True):
        variables.write(variable, value)
    return list(outputs[: len(state)])
