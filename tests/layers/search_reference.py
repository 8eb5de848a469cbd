"""Beam search in plain Python, for a model that is a function from a prefix to logits."""

import itertools
import math
from typing import NamedTuple

import numpy as np


class Found(NamedTuple):
    ids: tuple
    score: float
    finished: bool


def log_softmax(logits):
    logits = np.asarray(logits, np.float64)
    return logits - np.logaddexp.reduce(logits)


def scorer(alpha=0.6, start=5, min_length=0, max_length=math.inf):
    def score(total, n):
        inside = min_length <= n <= max_length
        return total / ((start + n) / (start + 1)) ** alpha - (0 if inside else 1000)

    return score


def by_score(found):
    return sorted(found, key=lambda each: -each.score)


def extensions(model, beams, ends, rate):
    """(ids, total), in the order of selection. Python's sort keeps ties in place."""
    options = []
    for ids, total in beams:
        if ids and ids[-1] in ends:
            options.append((total, ids, total))
            continue
        log_probs = log_softmax(model(ids))
        for rank, token in enumerate(np.argsort(-log_probs, kind="stable").tolist()):
            if log_probs[token] > -math.inf:
                new = total + log_probs[token]
                options.append((new - rate * rank, (*ids, token), new))
    return [option[1:] for option in sorted(options, key=lambda option: -option[0])]


def two_pools(model, width, steps, ends, score, rate=0.0):
    live, ended = [((), 0.0)], []
    for _ in range(steps):
        best = extensions(model, live, ends, rate)[: (1 + len(ends)) * width]
        live = [each for each in best if each[0][-1] not in ends][:width]
        ended += [Found(ids, score(t, len(ids)), True) for ids, t in best if ids[-1] in ends]
        ended = by_score(ended)[:width]
    return (ended + by_score(Found(ids, score(t, len(ids)), False) for ids, t in live))[:width]


def one_pool(model, width, steps, ends, score, rate=0.0):
    beams = [((), 0.0)]
    for _ in range(steps):
        beams = extensions(model, beams, ends, rate)[:width]
    return by_score(Found(ids, score(t, len(ids)), ids[-1] in ends) for ids, t in beams)


def exhaustive(model, vocab, steps, end, score):
    """Every sequence that ends in time, best first."""
    found, others = [], [token for token in range(vocab) if token != end]
    for n in range(steps):
        for start in itertools.product(others, repeat=n):
            ids = (*start, end)
            total = sum(log_softmax(model(ids[:i]))[token] for i, token in enumerate(ids))
            found.append(Found(ids, score(total, n + 1), True))
    return by_score(found)
