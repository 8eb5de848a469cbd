"""Groups inputs of like length into batches of a few shapes, so that few programs are compiled."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

_DEFAULT_ROWS = 32
# Bounds on a default batch's cached positions, and on the pairs of positions that attend.
_MAX_POSITIONS, _MAX_PAIRS = 2**15, 2**23


class Batch(NamedTuple):
    """The inputs `members`, to be padded to `rows` by `width`."""

    members: Sequence[int]
    rows: int
    width: int


def rounded_up(length: int) -> int:
    """The first of 16, 24, 32, 48, 64, 96 and so on that holds `length`."""
    power = max(_power_of_two(length), 16)
    return power * 3 // 4 if 16 < length <= power * 3 // 4 else power


def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def batches(
    lengths: Sequence[int], batch_size: int | None, beams: int, new_tokens: int
) -> Iterator[Batch]:
    """Longest first. The width changes only when it can halve; the rows with it, and at the end."""
    waiting = sorted(range(len(lengths)), key=lambda i: -lengths[i])
    start, width = 0, 0
    while start < len(waiting):
        needed = rounded_up(lengths[waiting[start]])
        width = width if needed <= width < 2 * needed else needed
        fitting = min(_MAX_POSITIONS // (beams * (width + new_tokens)), _MAX_PAIRS // width**2)
        most = batch_size or min(_DEFAULT_ROWS, _power_of_two(max(fitting, 1) + 1) // 2)
        rows = min(most, _power_of_two(len(waiting) - start))
        yield Batch(waiting[start : start + rows], rows, width)
        start += rows
