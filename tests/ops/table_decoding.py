"""The rows for decoding."""

import numpy as np

import namedmesh as nm
from tests.layers import search_reference
from tests.ops.table import BC, D, K, case, ints, real, same

layers = nm.layers


def beam_search(table, ids):
    def step_fn(step, tokens, state):
        return nm.gather(table, tokens, "b"), state

    return layers.beam_search(step_fn, ids, beam_dim=K, length_dim=D, eos_id=None).scores


def plain_beam_search(table, starts):
    def scores(start):
        found = search_reference.two_pools(
            lambda ids: table[(start, *ids)[-1]], 2, 3, [], search_reference.scorer()
        )
        return [each.score for each in found]

    return np.array(list(map(scores, starts)))


def walked_back(ids, parents):
    at, steps = np.arange(4), []
    for step in reversed(range(ids.shape[1])):
        steps.append(ids[at, step])
        at = parents[at, step]
    return np.stack(steps[::-1], 1)


def seen(ids):
    return np.eye(5)[ids[:, :2]].any(1)


def ends_a_seen_pair(ids):
    return np.array(
        [[(row[-1], token) in zip(row, row[1:], strict=False) for token in range(5)] for row in ids]
    )


# fmt: off
case("layers.beam_search", [BC, ints("a", 6)], "a k", beam_search, plain_beam_search)
case("layers.gather_tree", [ints("a c", 9), ints("a c", 4)], "a c", lambda *xs: layers.gather_tree(*xs, "a", "c"), walked_back)
case("layers.gather_tree of two beams", [], "d k",
     lambda: layers.gather_tree(nm.tensor([[2, 3], [4, 5], [6, 7]], "d k"), nm.tensor([[0, 0], [1, 0], [1, 0]], "d k"), K, D),
     lambda: np.array([[2, 5, 6], [3, 4, 7]]).T)
same("layers.penalize_repeats", [real("b c", -3, 0), ints("b d", 5)], "b c", lambda x, ids: layers.penalize_repeats(x, "c", ids, 2, 1.5),
     lambda xp, x, ids: xp.where(seen(np.asarray(ids)), x * 1.5, x))
case("layers.block_repeated_ngrams", [BC, ints("b a", 2)], "b c", lambda x, ids: layers.block_repeated_ngrams(x, "c", ids, 4, 2),
     lambda x, ids: np.where(ends_a_seen_pair(ids), -np.inf, x))
# fmt: on
