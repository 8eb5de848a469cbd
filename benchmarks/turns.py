"""Systems that take turns, each in a process and an environment of its own.

Only one is ever at work, and a slow spell of the machine falls on all alike. This file is imported
in each peer's environment, so it depends on the standard library alone.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any


def environment(folder: Path, requirements: Sequence[str], base: str = sys.executable) -> str:
    """The Python of a peer's own environment, which is made on first use."""
    python = str(folder / "bin" / "python")
    if not (folder / "ready").exists():
        print(f"Installing {' '.join(requirements)}", flush=True)
        subprocess.run([base, "-m", "venv", str(folder)], check=True)
        subprocess.run([python, "-m", "pip", "install", "-q", *requirements], check=True)
        (folder / "ready").touch()
    return python


class Player:
    """A process that calls `serve`."""

    def __init__(self, name: str, command: Sequence[Any], log: Path, settings: Mapping[str, str]):
        self.name, self.log = name, log
        with log.open("w") as errors:
            self.process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
                env={**os.environ, **settings},
            )

    def ask(self, *arguments: Any) -> tuple[Any, float]:
        """The answer, and the seconds that it took."""
        # Lets the last player's threads stop spinning.
        time.sleep(0.25)
        print(json.dumps(arguments), file=self.process.stdin, flush=True)
        reply = self.process.stdout.readline()
        if not reply:
            sys.exit(f"{self.name} failed: see {self.log}")
        return json.loads(reply)


def serve(build: Callable[[], Callable[..., Any]]) -> None:
    """Answers each line of standard input with the function that `build` returns."""
    # Libraries print to standard output too, so replies get a descriptor of their own.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    answer = build()
    for line in sys.stdin:
        arguments, start = json.loads(line), time.perf_counter()
        result = answer(*arguments)
        print(json.dumps([result, time.perf_counter() - start]), file=replies, flush=True)
