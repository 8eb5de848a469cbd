"""What a compiled function will hold, compute and communicate, found with no device work."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from namedmesh.core.dimensions import Shape
from namedmesh.core.dtypes import DType
from namedmesh.core.sharding import Splits, local_sizes
from namedmesh.lowering.lowering import Lowering
from namedmesh.lowering.memory import peak_bytes
from namedmesh.lowering.program import Collective, Local


class Placement(NamedTuple):
    """Where a tensor lies. `role` is "argument", "variable" or "result" (of any op)."""

    role: str
    name: str
    shape: Shape
    dtype: DType
    splits: Splits

    @property
    def slice_shape(self) -> tuple[int, ...]:
        return local_sizes(self.shape, self.splits)


class Report:
    """Per processor: `collectives`, `flops` (of contractions), `peak_bytes` and `tensors`."""

    def __init__(self, lowering: Lowering) -> None:
        self.layout = lowering.layout
        walked = list(lowering.program.block.walk())
        self._times = {each: times for each, times in walked if isinstance(each, Collective)}
        self.collectives: list[Collective] = list(self._times)
        self.flops = sum(each.flops * times for each, times in walked if isinstance(each, Local))
        self.peak_bytes = peak_bytes(lowering.program)

        graph = lowering.graph
        labels = {x: ("argument", str(i)) for i, x in enumerate(graph.parameters)}
        labels.update({x: ("variable", name) for name, x in graph.entry_values.items()})
        for y in lowering.splits:
            if y.node is not None and y.graph is not None:
                labels[y] = "result", str(y.node.location)
        self.tensors = [
            Placement(*label, x.shape, x.dtype, lowering.splits[x]) for x, label in labels.items()
        ]

    def __repr__(self) -> str:
        total = sum(each.bytes * times for each, times in self._times.items())
        summary = (
            f'Mesh "{self.layout.mesh_text}", layout "{self.layout}". Per processor: '
            f"{self.flops / 1e9:.3g} GFLOP, {_bytes(self.peak_bytes)} at the peak, "
            f"{_bytes(total)} in {sum(self._times.values())} collectives."
        )
        return "\n\n".join(filter(None, [summary, self._tensor_table(), self._collective_table()]))

    def _tensor_table(self) -> str:
        """One row for each set of dimensions, named after the first tensor that has it."""
        alike: dict[Any, list[Placement]] = {}
        for each in self.tensors:
            if each.shape:
                alike.setdefault((each.role, frozenset(each.shape)), []).append(each)
        rows = [
            (
                f"{first.role} {first.name}" + (f" and {len(rest)} more" if rest else ""),
                " ".join(
                    f"{dim}/{'+'.join(first.splits[dim.name].axes)}"
                    if dim.name in first.splits
                    else str(dim)
                    for dim in first.shape
                ),
                "x".join(map(str, first.slice_shape)),
            )
            for first, *rest in alike.values()
        ]
        return _table(("tensor", "dimensions/axes", "slice"), rows)

    def _collective_table(self) -> str:
        counts: Counter[tuple[str, str, str]] = Counter()
        sizes: Counter[tuple[str, str, str]] = Counter()
        for each, times in self._times.items():
            key = each.kind, "+".join(each.axes), str(each.location)
            counts[key] += times
            sizes[key] += times * each.bytes
        rows = [(*key[:2], str(count), _bytes(sizes[key]), key[2]) for key, count in counts.items()]
        return _table(("collective", "axes", "count", "bytes", "for"), rows)


def _bytes(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 4)
    return f"{count / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    if not rows:
        return ""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
