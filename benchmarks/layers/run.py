"""Times ops and layers beside JAX and Mesh TensorFlow, unsplit and over two processors."""

import argparse
import statistics
from pathlib import Path

from jobs import JOBS, turns

HERE = Path(__file__).parent


def player(system, options):
    command = [turns.interpreter(system, options), HERE / f"with_{system}.py"]
    settings = turns.PEER_SETTINGS.get(system, {})
    return turns.Player(system, command, options.envs / f"{system}.log", settings)


def compare(players, job, is_split, rounds):
    ours, *_ = answers = [each.ask(job, is_split, {})[0] for each in players]
    times = [[each.ask(job, is_split, {})[1] for each in players] for _ in range(rounds)]
    own, *_ = medians = [statistics.median(column) for column in zip(*times, strict=True)]
    cells = []
    for each, answer, median in zip(players, answers, medians, strict=True):
        off = max(abs(a - b) / (abs(b) or 1) for a, b in zip(answer, ours, strict=True))
        note = f", results differ by {off:.1%}" if off > 1e-3 else ""
        cells.append(f"{each.name} {median * 1e3:.1f} ms ({median / own:.2f}x{note})")
    print(f"{job + ', split' * is_split:23}", "  ".join(cells), flush=True)


def scaling(options):
    """Local attention in a new process for each length, to see its peak memory."""
    for length in (8192, 16384, 32768, 65536):
        ours = player("namedmesh", options)
        times = [ours.ask("local_attention", False, {"length": length})[1] for _ in range(4)]
        status = Path(f"/proc/{ours.process.pid}/status").read_text()
        peak = int(status.partition("VmHWM:")[2].split()[0]) // 1024
        print(
            f"local_attention, length {length}: {min(times) * 1e3:.0f} ms, process peak {peak} MiB"
        )
        ours.process.communicate()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", default=[*JOBS, "scaling"], choices=[*JOBS, "scaling"])
    parser.add_argument("--peers", nargs="*", default=["jax", "mtf"], choices=["jax", "mtf"])
    options = turns.parse_arguments(parser, rounds=7)
    players = [player(system, options) for system in ["namedmesh", *options.peers]]
    for job in (job for job in options.jobs if job in JOBS):
        able = [each for each in players if (each.name, job) != ("jax", "local_attention")]
        for is_split in (False, True):
            compare(able, job, is_split, options.rounds)
    for each in players:
        each.process.communicate()
    if "scaling" in options.jobs:
        scaling(options)


if __name__ == "__main__":
    main()
