"""Convolution and pooling. The last dimension is the channels, and those before it are spatial."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from namedmesh.core.autodiff import gradients
from namedmesh.core.dimensions import Dimension, DimLike, Shape, is_integer
from namedmesh.core.dtypes import DTypeLike, require
from namedmesh.core.errors import Error
from namedmesh.core.graph import require_tensor
from namedmesh.core.primitives import arange, cast, constant, operands, where, widened
from namedmesh.core.scopes import layer_scope
from namedmesh.core.tensor import Tensor
from namedmesh.core.windows import window
from namedmesh.ops.convolution import Sliding, convolve
from namedmesh.ops.elementwise import maximum
from namedmesh.ops.reshape import rename_dimension, replace_dimensions
from namedmesh.ops.slicing import in_blocks
from namedmesh.ops.variables import dtype_for, get_variable

Sizes: TypeAlias = int | Sequence[int]
_TAP_NAMES = ("filter_depth", "filter_height", "filter_width")


def _each(name: str, sizes: Sizes, rank: int) -> list[int]:
    listed = list(sizes) if isinstance(sizes, Sequence) else [sizes] * rank
    if len(listed) != rank or not all(is_integer(size) and size >= 1 for size in listed):
        raise Error(f"{name} must be {rank} integers from 1 up, or one for all, not {sizes!r}.")
    return listed


def _spatial(x: Tensor, rank: int) -> Shape:
    require("floating-point", require_tensor(x))
    if len(x.shape) <= rank:
        raise Error(f"needs {rank} spatial dimensions and then the channels, but got {x.shape}.")
    return x.shape[-1 - rank : -1]


def _slidings(
    space: Shape, taps: Sizes, strides: Sizes, dilations: Sizes, padding: str
) -> list[Sliding]:
    named = {"the window's size": taps, "strides": strides, "dilations": dilations}
    columns = [_each(name, sizes, len(space)) for name, sizes in named.items()]
    slidings = []
    for dim, count, stride, dilation in zip(space, *columns, strict=True):
        each = Sliding(dim, count, stride, dilation, 0, -(-dim.size // stride))
        if padding == "VALID":
            if each.reach > dim.size:
                raise Error(f"a window of {each.reach} does not fit in {dim} without padding.")
            each = each._replace(outputs=(dim.size - each.reach) // stride + 1)
        elif padding in ("SAME", "CAUSAL"):
            before = max(each.extent - dim.size, 0) // 2 if padding == "SAME" else each.reach - 1
            each = each._replace(before=before)
        else:
            raise Error(f'padding must be "SAME", "VALID" or "CAUSAL", not {padding!r}.')
        slidings.append(each)
    return slidings


def _conv(
    x: Tensor,
    output_dim: DimLike,
    kernel_of: Callable[[Shape], Tensor],
    sizes: Sequence[int],
    strides: Sizes,
    dilations: Sizes,
    padding: str,
    groups: int,
    transposed: bool,
) -> Tensor:
    rank = len(sizes)
    space, channels, (new,) = _spatial(x, rank), x.shape[-1], x.shape.resolve([output_dim])
    taken = x.shape[:-1] + new
    if channels.name == new.name:
        channels = channels.derive(taken.fresh(f"{new.name}_in"))
        x = rename_dimension(x, new.name, channels)
    taken += channels
    if not is_integer(groups) or groups < 1 or channels.size % groups or new.size % groups:
        raise Error(f"groups ({groups!r}) must divide both {channels} and {new}.")
    taps = Shape(
        Dimension(taken.fresh(n), size) for n, size in zip(_TAP_NAMES[-rank:], sizes, strict=True)
    )
    source, target = (new, channels) if transposed else (channels, new)
    shape = taps + [source.resized(source.size // groups), target]
    x, kernel = operands(x, kernel_of(shape))

    # A lone group stays out of the way of the channels' rules; several take the output's.
    group = (
        target.derive(taken.fresh("groups"), groups)
        if groups > 1
        else Dimension(taken.fresh("groups"), 1)
    )
    inner, outer = shape[-2], target.resized(target.size // groups)
    if groups > 1:
        outer = Dimension(taken.fresh(f"{target.name}_in_group"), outer.size)

    def forward(x: Tensor) -> Tensor:
        slidings = _slidings(_spatial(x, rank), sizes, strides, dilations, padding)
        grouped = (
            replace_dimensions(x, source, [group, inner]),
            replace_dimensions(kernel, target, [group, outer]),
        )
        return replace_dimensions(convolve(*grouped, slidings), [group, outer], target)

    if not transposed:
        return forward(x)
    grown = [
        each.dim.resized(
            each.dim.size * each.stride + (padding == "VALID") * max(each.reach - each.stride, 0)
        )
        for each in _slidings(space, sizes, strides, dilations, "SAME")
    ]
    # The convolution is linear, so its gradient at any point is its transpose.
    point = constant(0, x.shape[: -1 - rank] + grown + new, x.dtype)
    return gradients(forward(point) * x, [point])[0]


def _layer(rank: int, transposed: bool) -> Callable[..., Tensor]:
    default_name = f"conv{rank}d" + "_transpose" * transposed

    def layer(
        x: Tensor,
        output_dim: DimLike,
        filter_size: Sizes = (3,) * rank,
        strides: Sizes = (1,) * rank,
        padding: str = "SAME",
        filter_initializer: Any = None,
        variable_dtype: DTypeLike = None,
        name: str | None = None,
        *,
        dilations: Sizes = 1,
        groups: int = 1,
    ) -> Tensor:
        """TensorFlow's convolution of this name, of x [batch..., space..., channels], with no bias.

        `padding` is "SAME", "VALID" or "CAUSAL". A size is one integer, or one for each spatial
        dimension. `kernel` is [taps..., in / groups, out]. A transposed convolution multiplies
        sizes by the strides, and its `kernel` is [taps..., out / groups, in].
        """
        sizes, dtype = (
            _each("filter_size", filter_size, rank),
            dtype_for(require_tensor(x), variable_dtype),
        )

        def kernel_of(shape: Shape) -> Tensor:
            with layer_scope(name, default_name):
                return get_variable("kernel", shape, filter_initializer, dtype)

        return _conv(
            x, output_dim, kernel_of, sizes, strides, dilations, padding, groups, transposed
        )

    # Errors name a call by its code.
    layer.__code__ = layer.__code__.replace(co_name=default_name, co_qualname=default_name)
    layer.__name__ = layer.__qualname__ = default_name
    return layer


conv1d, conv2d, conv3d = (_layer(rank, False) for rank in (1, 2, 3))
conv1d_transpose, conv2d_transpose, conv3d_transpose = (_layer(rank, True) for rank in (1, 2, 3))


def _pooled(
    x: Tensor, each: Sliding, combine: Callable[[Tensor, Tensor], Tensor], fill: float
) -> Tensor:
    """Along one dimension: every tap's elements, combined in order."""
    outputs, phase = each.dim.resized(each.outputs), Dimension(x.shape.fresh("phase"), each.stride)

    def tap(offset: int) -> Tensor:
        moved = window(x, each.dim.resized(each.outputs * each.stride), offset)
        position = arange(outputs) * each.stride + offset
        elements = in_blocks(moved, each.dim.name, outputs, phase)[{phase: 0}]
        return where((position >= 0) & (position < each.dim.size), elements, fill)

    return functools.reduce(combine, (tap(t - each.before) for t in range(each.taps)))


def _windows(x: Tensor, size: Sequence[int], strides: Sizes | None, padding: str) -> list[Sliding]:
    if not isinstance(size, Sequence):
        raise Error(f"size has an entry for each spatial dimension, such as (2, 2), not {size!r}.")
    return _slidings(_spatial(x, len(size)), size, size if strides is None else strides, 1, padding)


def max_pool(
    x: Tensor, size: Sequence[int], strides: Sizes | None = None, padding: str = "VALID"
) -> Tensor:
    """The largest value in each window. By default windows do not overlap."""
    for each in reversed(_windows(x, size, strides, padding)):
        x = _pooled(x, each, maximum, -math.inf)
    return x


def avg_pool(
    x: Tensor, size: Sequence[int], strides: Sizes | None = None, padding: str = "VALID"
) -> Tensor:
    """The mean of each window, in which padding does not count."""
    y = widened(x)
    for each in _windows(x, size, strides, padding):
        ones = constant(1, each.dim, y.dtype)
        y = _pooled(y, each, Tensor.__add__, 0) / _pooled(ones, each, Tensor.__add__, 0)
    return cast(y, x.dtype)
