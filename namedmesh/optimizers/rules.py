"""Update rules. Each maps (directions, variables), both by variable name, to new directions."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from typing import TypeAlias

from namedmesh.core.errors import Error
from namedmesh.core.primitives import cast, constant, reduce_sum, widened
from namedmesh.core.tensor import Tensor
from namedmesh.core.variables import Patterns, matching
from namedmesh.ops.elementwise import expm1, maximum, sqrt, square
from namedmesh.ops.variables import assign, assign_add, get_variable

ByName: TypeAlias = Mapping[str, Tensor]
Rule: TypeAlias = Callable[[ByName, ByName], ByName]


def _slot(name: str, slot: str, like: Tensor) -> Tensor:
    """State of a variable's own shape, so that it is split as the variable is."""
    return get_variable(f"{slot}/{name}", like.shape, 0, like.dtype, trainable=False)


def _require_fraction(**values: float) -> None:
    for name, value in values.items():
        if not 0 <= value < 1:
            raise Error(f"{name} must be at least 0 and less than 1, not {value!r}.")


def global_norm(xs: Iterable[Tensor]) -> Tensor:
    """The Euclidean norm of all the elements of all the tensors."""
    squares = [reduce_sum(square(widened(x))) for x in xs] or [constant(0.0)]
    widest = max((x.dtype for x in squares), key=lambda dtype: dtype.size)
    first, *rest = (cast(x, widest) for x in squares)
    return sqrt(sum(rest, first))


def clip_by_global_norm(max_norm: float) -> Rule:
    """Scales all directions together so that their global norm is at most `max_norm`."""
    if not max_norm > 0:
        raise Error(f"the largest norm must be above 0, not {max_norm!r}.")

    def rule(directions: ByName, variables: ByName) -> ByName:
        factor = max_norm / maximum(global_norm(directions.values()), max_norm)
        return {name: x * cast(factor, x.dtype) for name, x in directions.items()}

    return rule


def with_momentum(decay: float) -> Rule:
    """velocity = decay * velocity + direction"""
    _require_fraction(momentum=decay)

    def moved(name: str, x: Tensor) -> Tensor:
        velocity = _slot(name, "velocity", x)
        return assign(velocity, decay * velocity + x)

    return lambda directions, _: {name: moved(name, x) for name, x in directions.items()}


def scale_by_adam(beta1: float = 0.9, beta2: float = 0.999, epsilon: float = 1e-8) -> Rule:
    """The running mean over the root of the running mean square, both corrected for their start."""
    _require_fraction(beta1=beta1, beta2=beta2)

    def scaled(name: str, x: Tensor) -> Tensor:
        # Counted for each variable, since one may join the training late.
        count = cast(assign_add(get_variable(f"count/{name}", [], 0, "int32"), 1), x.dtype)
        mean, mean_square = _slot(name, "mean", x), _slot(name, "mean_square", x)
        mean = assign(mean, beta1 * mean + (1 - beta1) * x)
        mean_square = assign(mean_square, beta2 * mean_square + (1 - beta2) * square(x))
        first, second = (-1 / expm1(count * math.log(b)) if b else 1 for b in (beta1, beta2))
        return mean * first / (sqrt(mean_square * second) + epsilon)

    return lambda directions, _: {name: scaled(name, x) for name, x in directions.items()}


def add_weight_decay(rate: float, variables: Patterns = None) -> Rule:
    """Adds `rate` times each variable that matches the glob patterns to its direction."""

    def rule(directions: ByName, values: ByName) -> ByName:
        decayed = matching(directions, variables)
        return {**directions, **{name: directions[name] + rate * values[name] for name in decayed}}

    return rule
