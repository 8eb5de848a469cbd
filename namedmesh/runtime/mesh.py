"""The mesh: processors, a layout, and the variables stored on them."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import Any

from namedmesh.core.dimensions import Shape, is_integer
from namedmesh.core.errors import Error
from namedmesh.core.variables import Patterns
from namedmesh.lowering.layout import Layout, Pairs
from namedmesh.runtime import checkpoints
from namedmesh.runtime.compiled import Compiled
from namedmesh.runtime.processors import Processors
from namedmesh.runtime.variable_store import VariableStore


class Mesh:
    """`Mesh("x:4,y:2", layout="batch:x,heads:y")`.

    Processors are dealt evenly over `devices`: by default the visible GPUs, or else the CPU.
    `seed` decides every first value of a variable and every random draw.
    """

    def __init__(
        self,
        shape: Pairs = "",
        layout: Pairs = "",
        *,
        devices: Sequence[Any] | None = None,
        seed: int = 0,
    ) -> None:
        if not is_integer(seed):
            raise Error(f"the seed must be an integer, not {seed!r}.")
        self.layout = Layout(shape, layout)
        self.seed = int(seed)
        self.processors = Processors(self.shape, devices)
        self.variables = VariableStore(self.processors, self.layout)
        # By function name: with the seed, the whole random state.
        self.call_counts: dict[str, int] = {}

    @property
    def shape(self) -> Shape:
        return self.layout.mesh_shape

    @property
    def devices(self) -> list[str]:
        """Each processor's device, in row-major order of the mesh's axes."""
        return list(self.processors.devices)

    def compile(self, fn: Callable[..., Any], layout: Pairs | None = None) -> Compiled:
        """`fn` for this mesh, under its own layout if one is given.

        Arguments and results are nested tuples, lists and dicts of tensors. Any other argument
        is static: each new value traces again.
        """
        return Compiled(self, fn, self.layout if layout is None else Layout(self.shape, layout))

    def save(self, path: str | os.PathLike[str], variables: Patterns = None) -> None:
        """Writes the variables (those that match the glob patterns) and the random state."""
        checkpoints.save(self, os.fspath(path), variables)

    def restore(self, path: str | os.PathLike[str], variables: Patterns = None) -> None:
        """Reads what any mesh saved. With patterns it reads those variables alone."""
        checkpoints.restore(self, os.fspath(path), variables)

    def __repr__(self) -> str:
        return f'Mesh("{self.layout.mesh_text}", layout="{self.layout}", seed={self.seed})'
