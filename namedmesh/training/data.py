"""Text as bytes, cut into windows for a language model."""

from __future__ import annotations

import glob
import os
import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path

import gin
import numpy as np

from namedmesh.core.errors import Error
from namedmesh.training.text_files import read_text

VOCAB_SIZE = 256
MAX_BYTES = 2**31
_BLOCK_BYTES = 8192


@gin.configurable
class ByteCorpus:
    """UTF-8 text files, by glob pattern, held in memory. The default is Python's own library.

    One block of up to 8 KiB in every `held_out_one_in` is kept out of training.
    """

    def __init__(self, files: str | Sequence[str] | None = None, held_out_one_in: int = 20) -> None:
        if files is None:
            files = os.path.join(glob.escape(sysconfig.get_path("stdlib")), "*.py")
        if held_out_one_in < 2:
            raise Error(f"held_out_one_in must be 2 or more, not {held_out_one_in!r}.")
        paths = _matching([files] if isinstance(files, str) else files)
        if sum(path.stat().st_size for path in paths) > MAX_BYTES:
            raise Error(
                f"the files {files!r} hold more than the limit of {MAX_BYTES // 2**30} GiB."
            )
        texts = (read_text(path).strip("\n") for path in paths)
        data = np.frombuffer("".join(f"{text}\n" for text in texts).encode(), np.uint8)
        size = max(1, min(_BLOCK_BYTES, data.size // held_out_one_in))
        blocks = np.split(data, range(size, data.size, size))
        held = range(held_out_one_in - 1, len(blocks), held_out_one_in)
        self.held_out = np.concatenate([data[:0], *(blocks[i] for i in held)])
        self.training = np.concatenate([block for i, block in enumerate(blocks) if i not in held])

    def require_length(self, length: int) -> None:
        if self.held_out.size <= length:
            raise Error(
                f"the text is too short: its held-out part has {self.held_out.size} bytes, and one "
                f"example needs {length + 1}. Give more text, or a smaller train.length."
            )

    def training_batches(self, batch_size: int, length: int, seed: int) -> Iterator[np.ndarray]:
        """Endless [batch_size, length + 1] windows. Each pass cuts and shuffles the text anew."""
        random = np.random.default_rng(seed % 2**64)
        starts = np.zeros(0, int)
        while True:
            while starts.size < batch_size:
                cuts = np.arange(
                    random.integers(min(length, self.training.size - length)),
                    self.training.size - length,
                    length,
                )
                starts = np.concatenate([starts, random.permutation(cuts)])
            yield _windows(self.training, starts[:batch_size], length)
            starts = starts[batch_size:]

    def held_out_windows(self, length: int, most: int) -> np.ndarray:
        """Up to `most` windows that do not overlap, spread evenly over the held-out text."""
        starts = np.arange(0, self.held_out.size - length, length)
        chosen = np.linspace(0, starts.size - 1, min(most, starts.size)).astype(int)
        return _windows(self.held_out, starts[chosen], length)


def _windows(data: np.ndarray, starts: np.ndarray, length: int) -> np.ndarray:
    return data[starts[:, None] + np.arange(length + 1)].astype(np.int32)


def _matching(patterns: Sequence[str]) -> list[Path]:
    paths: list[Path] = []
    for pattern in map(os.path.expanduser, patterns):
        names = [pattern] if os.path.isfile(pattern) else sorted(glob.glob(pattern, recursive=True))
        found = [Path(name) for name in names if os.path.isfile(name)]
        if not found:
            raise Error(f"no file matches {pattern!r}.")
        paths += found
    return list(dict.fromkeys(paths))
