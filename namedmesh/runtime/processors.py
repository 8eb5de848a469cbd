"""The processors of a mesh, and the devices they run on."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from namedmesh.core.dimensions import Shape
from namedmesh.core.errors import Error
from namedmesh.lowering.layout import checked_order


class Processors:
    """Processors are numbered in row-major order of the mesh's axes.

    Physical numbers are dealt evenly over the devices. Processor k has `logical_to_physical[k]`.
    """

    def __init__(
        self,
        mesh_shape: Shape,
        devices: Sequence[Any] | None,
        logical_to_physical: Sequence[int] | None = None,
    ) -> None:
        self.mesh_shape = mesh_shape
        self.count = mesh_shape.size
        names = _default_devices()[: self.count] if devices is None else _resolved(devices)
        if not names or self.count % len(names):
            raise Error(
                f"{self.count} processors cannot be dealt evenly over {len(names)} devices. "
                "Change the mesh shape, or pass devices= with a count that divides it."
            )
        platforms = {tf.DeviceSpec.from_string(name).device_type for name in names}
        if len(platforms) > 1:
            raise Error(f"a mesh's devices must be of one type, not {sorted(platforms)}.")
        self.platform: str = platforms.pop()
        self.logical_to_physical: list[int] = checked_order(
            logical_to_physical, self.count
        ).tolist()
        self.devices = [names[at * len(names) // self.count] for at in self.logical_to_physical]
        self.positions = functools.cache(self._positions)
        self.twins = functools.cache(self._twins)

    def _positions(self, axes: tuple[str, ...]) -> list[int]:
        """Each processor's row-major number along `axes`."""
        grid = dict(zip(self.mesh_shape.names, np.indices(self.mesh_shape.sizes), strict=True))
        position = np.zeros(self.mesh_shape.sizes, int)
        for axis in axes:
            position = position * self.mesh_shape[axis].size + grid[axis]
        return list(position.ravel().tolist())

    def _twins(self, varies: Collection[str]) -> list[int]:
        """For each processor, the first on its device that agrees with it along `varies`."""
        first: dict[tuple[str, int], int] = {}
        keys = zip(self.devices, self.positions(tuple(varies)), strict=True)
        return [first.setdefault(key, number) for number, key in enumerate(keys)]

    def groups(self, axes: tuple[str, ...]) -> list[list[int]]:
        """The sets of processors that differ only along `axes`, each in row-major order of them."""
        others = self.positions((self.mesh_shape - axes).names)
        order = np.lexsort((self.positions(axes), others))
        return list(order.reshape(-1, self.mesh_shape.select(axes).size).tolist())


def _default_devices() -> list[str]:
    found = tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU")[:1]
    return [device.name for device in found]


def _resolved(devices: Sequence[Any]) -> list[str]:
    visible = [device.name for device in tf.config.list_logical_devices()]
    if isinstance(devices, str):
        raise Error(f"devices is a list of devices, such as [{devices!r}].")
    names = []
    for device in devices:
        name = str(getattr(device, "name", device))
        tail = ":".join(name.upper().replace("/", ":").split(":")[-2:])
        match = next((known for known in visible if known.endswith(f":{tail}")), None)
        if match is None or ("/job:" in name and name != match):
            raise Error(f"there is no device {name!r}. TensorFlow sees {visible}.")
        names.append(match)
    return names
