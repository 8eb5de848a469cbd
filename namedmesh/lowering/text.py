"""Sizes, times and tables, to and from text."""

from __future__ import annotations

import numbers
import re
from collections.abc import Sequence

from namedmesh.core.errors import Error


def bytes_text(count: float) -> str:
    power = min(max(int(count).bit_length() - 1, 0) // 10, 4)
    return f"{count / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def parse_bytes(given: float | str) -> float:
    """A number of bytes, or text such as "16GiB" or "80 GB"."""
    pattern = r"\s*(\d+\.?\d*(?:e\+?\d+)?)\s*(?:([kmgt])(i?)b|b)?\s*"
    count = 0.0
    if isinstance(given, numbers.Real) and not isinstance(given, bool):
        count = float(given)
    elif isinstance(given, str) and (match := re.fullmatch(pattern, given.lower())):
        number, prefix, binary = match.groups()
        count = float(number) * (1024 if binary else 1000) ** " kmgt".index(prefix or " ")
    if not count >= 1:
        raise Error(f'a memory limit is a number of bytes or text like "16GiB", not {given!r}.')
    return count


def seconds_text(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{seconds * scale:.4g} {unit}"


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    if not rows:
        return ""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
