"""Reading and assigning variables."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from namedmesh.core import variables
from namedmesh.core.dimensions import DimsLike, Shape
from namedmesh.core.dtypes import DType, DTypeLike, accumulator, as_dtype
from namedmesh.core.errors import Error, user_location
from namedmesh.core.graph import current_graph
from namedmesh.core.primitives import broadcast, cast, constant
from namedmesh.core.random_keys import key
from namedmesh.core.scopes import full_name
from namedmesh.core.tensor import Operand, Tensor, tensor
from namedmesh.ops import initializers


@dataclass(frozen=True, init=False)
class VariableDType:
    """The type in which a variable is stored and updated, and the one that the model sees."""

    master_dtype: DType
    activation_dtype: DType

    def __init__(
        self, master_dtype: DTypeLike = "float32", activation_dtype: DTypeLike = None
    ) -> None:
        seen = master_dtype if activation_dtype is None else activation_dtype
        object.__setattr__(self, "master_dtype", as_dtype(master_dtype))
        object.__setattr__(self, "activation_dtype", as_dtype(seen))


def dtype_for(x: Tensor, given: DTypeLike = None) -> DTypeLike:
    """What a layer on `x` asks for by default: stored in 32 bits or more, and seen as `x` is."""
    return VariableDType(accumulator(x.dtype), x.dtype) if given is None else given


def get_variable(
    name: str,
    shape: DimsLike,
    initializer: Any = None,
    dtype: DTypeLike = "float32",
    trainable: bool = True,
) -> Tensor:
    """The current value of the variable `name` in the current scope, made if it is new.

    `initializer` is one of `nm.initializers`, a number, an array, a tensor, or a Keras-style
    function of (sizes, dtype). The default is Glorot uniform, or zeros if the type is not a float.
    """
    types = dtype if isinstance(dtype, VariableDType) else VariableDType(dtype)
    name, shape, stored = full_name(name), Shape(shape), types.master_dtype
    make = _as_named_ops(initializer, name, shape, stored)
    variable = variables.Variable(
        name,
        shape,
        stored,
        lambda: broadcast(make(), shape),
        trainable and stored.is_floating,
        user_location(),
    )
    value = variables.read(variable)
    seen = cast(value, types.activation_dtype)
    seen.variable = value.variable
    return seen


def _as_named_ops(given: Any, name: str, shape: Shape, dtype: DType) -> Callable[[], Tensor]:
    if given is None:
        given = initializers.glorot_uniform() if dtype.is_floating else 0
    if isinstance(given, initializers.Initializer):
        return lambda: cast(given.make(shape, dtype), dtype)
    if isinstance(given, numbers.Number):
        return lambda: constant(given, shape, dtype)
    if callable(given):
        return lambda: cast(_called(given, name, shape, dtype), dtype)
    value = given if isinstance(given, Tensor) else tensor(given, shape, dtype)
    if value.data is None:
        raise Error(f'the first value of "{name}" cannot be a traced tensor. Use nm.initializers.')
    shape.select(value.shape)
    return lambda: cast(value, dtype)


def _called(function: Any, name: str, shape: Shape, dtype: DType) -> Tensor:
    """The whole value from a Keras-style initializer, which is given a seed if it lacks one."""
    config = function.get_config() if hasattr(function, "get_config") else {}
    if config.get("seed", 0) is None:
        seed = int(key(current_graph().root.seed, name)) % 2**31
        function = function.from_config({**config, "seed": seed})
    value = function(shape.sizes, dtype=dtype.name)
    return value if isinstance(value, Tensor) else tensor(value, shape, dtype)


def _variable_of(x: Tensor) -> variables.Variable:
    variable = x.variable if isinstance(x, Tensor) else None
    if variable is None:
        raise Error("the first argument must be a tensor that get_variable or assign returned.")
    graph = current_graph()
    graph.require_visible(x)
    if graph.root.variables.get(variable.name) is not variable:
        raise Error(f'"{variable.name}" was read outside this function. Call get_variable in it.')
    return variable


def assign(variable: Tensor, value: Operand) -> Tensor:
    """Gives a variable a new value, and returns it. Later `get_variable` calls see it.

    In a compiled function it is stored when the call ends, and only if no check has failed.
    """
    target = _variable_of(variable)
    if not isinstance(value, Tensor):
        value = constant(value, (), target.dtype)
    if value.dtype not in (target.dtype, variable.dtype):
        raise Error(f'"{target.name}" is {target.dtype.name}, but the value is {value.dtype.name}.')
    stored = variables.write(target, broadcast(cast(value, target.dtype), target.shape))
    seen = cast(stored, variable.dtype)
    seen.variable = target
    return seen


def assign_add(variable: Tensor, value: Operand) -> Tensor:
    """Adds to the variable's current value, in the type that it is stored in."""
    current = variables.read(_variable_of(variable))
    if isinstance(value, Tensor) and value.dtype == variable.dtype:
        value = cast(value, current.dtype)
    return assign(variable, current + value)
