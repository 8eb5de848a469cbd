"""Times one training step in namedmesh and its peers, after checking that their losses agree.

Every system runs in a process of its own. They take turns step by step, so that a slow spell of
the machine falls on all alike, and only one is ever at work.
"""

from __future__ import annotations

import argparse
import dataclasses
import json
import os
import platform
import statistics
import sys
from pathlib import Path

from problem import SPLIT_DIMS, Problem, turns

HERE = Path(__file__).parent
LAYOUTS = ["|", "x:2|batch:x", "x:2|heads:x,ff:x,vocab:x"]
VARIANTS = {
    "namedmesh": [f"{style}|{layout}" for style in ("library", "einsum") for layout in LAYOUTS],
    "jax": list(SPLIT_DIMS),
    "torch": ["eager", "compile"],
    "dtensor": list(SPLIT_DIMS),
    "mtf": list(SPLIT_DIMS),
}
CHECKED_STEPS, LOSS_TOLERANCE = 3, 1e-3


class Worker(turns.Player):
    def __init__(self, system: str, variant: str, problem: Problem, options: argparse.Namespace):
        self.system, self.variant, self.times = system, variant, []
        script, sizes = HERE / f"with_{system}.py", json.dumps(dataclasses.asdict(problem))
        command = [turns.interpreter(system, options), script, sizes, variant]
        log = options.envs / f"{system}.log"
        super().__init__(f"{system} {variant}", command, log, turns.PEER_SETTINGS.get(system, {}))
        self.losses, (self.first_time, *_) = zip(
            *(self.ask() for _ in range(CHECKED_STEPS)), strict=True
        )

    @property
    def median(self) -> float:
        return statistics.median(self.times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--systems", nargs="+", default=list(VARIANTS), choices=list(VARIANTS))
    parser.add_argument("--sizes", type=json.loads, default={}, help='such as {"length": 512}')
    options = turns.parse_arguments(parser, rounds=15)
    problem = Problem(**options.sizes)

    workers = []
    for system in options.systems:
        for variant in VARIANTS[system]:
            workers.append(worker := Worker(system, variant, problem, options))
            print(
                f"{system} {variant}: losses {[round(loss, 4) for loss in worker.losses]}",
                flush=True,
            )
            pairs = zip(worker.losses, workers[0].losses, strict=True)
            if not all(abs(own - first) <= LOSS_TOLERANCE for own, first in pairs):
                sys.exit(f"{system} {variant} computes another loss than {workers[0].system}.")
    for _ in range(options.rounds):
        for worker in workers:
            worker.times.append(worker.ask()[1])
    for worker in workers:
        worker.process.communicate()
    summarize(problem, workers)


def summarize(problem: Problem, workers: list[Worker]) -> None:
    print(
        f"\n{problem}, {problem.flops / 1e9:.0f} GFLOP; {os.cpu_count()} {platform.machine()} cores"
    )
    print(f"{'':45} {'median ms':>9} {'fastest':>8} {'GFLOP/s':>8} {'first step s':>12}")
    for w in workers:
        print(
            f"{w.system + ' ' + w.variant:45} {w.median * 1e3:9.1f} {min(w.times) * 1e3:8.1f} "
            f"{problem.flops / w.median / 1e9:8.0f} {w.first_time:12.1f}"
        )
    ours = [w for w in workers if w.system == "namedmesh"]
    peers = [w for w in workers if w.system != "namedmesh"]
    if ours:
        library, einsum = (
            min(w.median for w in ours if w.variant.startswith(style))
            for style in ("library", "einsum")
        )
        print(f"\nBare einsums take {einsum / library:.2f}x the library's time.")
    if ours and peers:
        best = min(peers, key=lambda w: w.median)
        print(f"namedmesh is {best.median / library:.2f}x as fast as {best.system} {best.variant}.")


if __name__ == "__main__":
    main()
