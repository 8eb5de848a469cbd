import functools
import json
import math
from pathlib import Path

import numpy as np
import pytest

import namedmesh as nm
from namedmesh.layers import KVCache, LengthPenalty, beam_search
from tests.helpers import close, normal, run
from tests.layers import search_reference as reference

LAYOUTS = {
    "unsplit": {},
    "even": {"mesh": "x:2", "layout": "vocab:x"},
    "uneven, with an unused axis": {"mesh": "x:3,idle:2", "layout": "beam:x,vocab:x"},
}
SPLIT = {"mesh": "x:2", "layout": "vocab:x"}
BOTH = {"mesh": "x:2,y:2", "layout": "vocab:x,beam:y"}
PENALTY_CASES = json.loads(Path(__file__).with_name("length_penalty.json").read_text())
STATES, PAD = 11, -1


def sizes(beams, steps):
    return {"beam_dim": nm.Dimension("beam", beams), "length_dim": nm.Dimension("length", steps)}


def sharpness(step):
    """Without it, the same transitions in another order would tie but for rounding."""
    return 1 + step / 8


def automaton(table):
    """Each row's logits depend on its whole prefix, through a number kept in the state."""

    def step_fn(step, tokens, state):
        state = (state * 3 + tokens) % STATES
        return nm.gather(table, state, "state") * sharpness(nm.cast(step, "float32")), state

    return step_fn, nm.zeros(table.shape[:1], "int32"), 1


def state_after(ids):
    return functools.reduce(lambda state, token: (state * 3 + token) % STATES, (0, *ids), 1)


def plain_automaton(table, prompt=()):
    return lambda ids: table[state_after((*prompt, *ids))] * sharpness(len(prompt) + len(ids))


def random_tables(rows, vocab, seed):
    random = np.random.default_rng(seed)
    tables = random.normal(size=(rows, STATES, vocab)) * random.uniform(0.5, 3, (rows, 1, 1))
    barred = random.random(tables.shape) < np.linspace(0, 0.8, rows)[:, None, None]
    barred &= tables < tables.max(-1, keepdims=True)
    return np.where(barred, -np.inf, tables).astype(np.float32)


def assert_found(result, row, expected):
    ids, scores, lengths, finished = (x.numpy()[row] for x in result[:4])
    empty = [reference.Found((), -math.inf, False)] * (len(ids) - len(expected))
    wanted = [*expected, *empty]
    assert ids.tolist() == [[*each.ids, *[PAD] * (ids.shape[1] - len(each.ids))] for each in wanted]
    assert lengths.tolist() == [len(each.ids) for each in wanted]
    assert finished.tolist() == [each.finished for each in wanted]
    close(scores, [each.score for each in wanted])


@pytest.mark.parametrize(
    ("beams", "vocab", "ends", "penalty", "options", "layout"),
    [
        (3, 7, [0], {}, {}, {}),
        (3, 7, [0], {}, {"stop_early": False}, BOTH),
        (1, 5, [2], {"alpha": 2.0, "start": 0}, {}, {}),
        (2, 9, [1, 4], {"alpha": -1.0, "min_length": 2, "max_length": 5}, {}, {}),
        (5, 3, [1], {"alpha": 0.0}, {}, {"mesh": "x:3", "layout": "batch:x"}),
        (3, 6, [1], {}, {"diversity_rate": 0.7}, {"mesh": "x:2", "layout": "beam:x"}),
        (4, 6, [0, 3], {"alpha": 1.0}, {"keep_finished_in_beam": True}, SPLIT),
        (3, 5, [1], {}, {"keep_finished_in_beam": True, "diversity_rate": 0.4}, {}),
    ],
)
def test_equals_the_plain_rules(beams, vocab, ends, penalty, options, layout):
    def search(table):
        settings = {"eos_id": ends, "pad_id": PAD, "length_penalty": LengthPenalty(**penalty)}
        return beam_search(*automaton(table), **sizes(beams, 7), **settings, **options)

    tables = random_tables(40, vocab, seed=beams * vocab)
    result = run(search, nm.tensor(tables, "batch state vocab"), **layout)
    rules = reference.one_pool if options.get("keep_finished_in_beam") else reference.two_pools
    score, rate = reference.scorer(**penalty), options.get("diversity_rate", 0)
    for row, table in enumerate(tables):
        assert_found(result, row, rules(plain_automaton(table), beams, 7, ends, score, rate))


def test_a_wide_beam_equals_exhaustive_search():
    tables = normal(6, STATES, 3) * 2

    def search(table):
        return beam_search(*automaton(table), **sizes(15, 4), eos_id=1, pad_id=PAD)

    result = run(search, nm.tensor(tables, "batch state vocab"), **SPLIT)
    for row, table in enumerate(tables):
        every = reference.exhaustive(plain_automaton(table), 3, 4, 1, reference.scorer())
        assert_found(result, row, every)


def test_prompts_limits_and_starting_log_probs():
    tables, prompts = normal(4, STATES, 5) * 2, [[], [1], [3, 1, 4], [2, 2]]
    limits, starts = [5, 2, 4, 9], [0.0, -1.5, 2.0, -0.25]

    def search(table):
        return beam_search(
            *automaton(table),
            **sizes(2, 5),
            eos_id=1,
            pad_id=PAD,
            prompt=nm.tensor([(each + [-9] * 3)[:3] for each in prompts], "batch length"),
            prompt_lengths=nm.tensor(list(map(len, prompts)), "batch"),
            max_length=nm.tensor(limits, "batch"),
            start_log_probs=nm.tensor(starts, "batch"),
        )

    result = run(search, nm.tensor(tables, "batch state vocab"), **SPLIT)
    for row, (table, prompt, limit, start) in enumerate(
        zip(tables, prompts, limits, starts, strict=True)
    ):

        def score(total, n, start=start):
            return reference.scorer()(total + start, n)

        assert_found(
            result,
            row,
            reference.two_pools(plain_automaton(table, prompt), 2, min(limit, 5), [1], score),
        )


def by_step(logits, beams, steps=None, layout=None, **settings):
    """Beam search in which each row gets `logits[row][step]`, and the last of them from then on."""
    table = nm.tensor(np.float32(logits), "batch time vocab")

    def search(table):
        def step_fn(step, tokens, state):
            return nm.gather(table, nm.minimum(step, table.shape["time"].size - 1), "time"), step

        start, shape = nm.zeros(table.shape[:1], "int32"), sizes(beams, steps or len(logits[0]))
        return beam_search(step_fn, start, 0, **shape, **{"eos_id": 1} | settings)

    return run(search, table, **({"mesh": None} if layout is None else layout))


def logs(*rows):
    with np.errstate(divide="ignore"):
        return np.log(rows)


def penalty_of(case):
    longest = case["max_len"] if case["max_len"] > 0 else None
    return LengthPenalty(case["alpha"], case["start"], case["min_len"], longest)


def test_recorded_length_penalty_searches():
    cases = PENALTY_CASES["cases"]
    settings = {key: [case[key] for case in cases] for key in ("alpha", "start", "min_len")}
    settings["max_len"] = [case["max_len"] if case["max_len"] > 0 else 99 for case in cases]
    penalty = LengthPenalty(*(nm.tensor(values, "batch") for values in settings.values()))
    logits = [np.eye(7)[case["targets"]] * 100 for case in cases]
    result = by_step(logits, 3, layout=SPLIT, length_penalty=penalty)
    assert result.ids.numpy()[:, 0].tolist() == [case["expected"] for case in cases]
    close(result.scores.numpy()[:, 0], [case["observed_best_score"] for case in cases], 1e-4)


def test_recorded_length_penalty_values():
    for case in PENALTY_CASES["normalization_values"]:
        close(penalty_of(case)(case["log_prob"], case["length"]), case["score"], 1e-4)


END, A = [0, 1, 0, 0], [0, 0, 1, 0]
LATE_WINNER = [[0, 0.55, 0.45, 0], A, A, END]
UNFILLED = [[0.01, 0.6, 0.3, 0.09], [0.01, 0.97, 0.01, 0.01]]
LOSSY = [[0.02, 0.28, 0.36, 0.34], [0.33, 0.01, 0.33, 0.33]]
SLOW = [[0.3, 0.01, 0.35, 0.34]]
# By number of beams: each step's chances, alpha and the steps; then a place, its ids and score.
FAULTS = {
    1: [
        (LATE_WINNER, 1, 4, 0, [2, 2, 2, 1], -0.532),
        (LATE_WINNER, 0, 4, 0, [1], -0.598),
        ([[0, 0.3, 0.7, 0], END], -1, 20, 0, [2, 1], -0.416),
    ],
    2: [
        (LATE_WINNER, 1, 4, 0, [2, 2, 2, 1], -0.532),
        (UNFILLED, 0, 5, 1, [2, 1], -1.2344),
        (LOSSY, 0, 2, 0, [1], -1.273),
        (SLOW, 0, 20, 0, [2] * 20, 20 * math.log(0.35)),
    ],
}


def assert_right(cases, beams, layout):
    chances, alphas, limits, *_ = zip(*cases, strict=True)
    result = by_step(
        logs(*((steps + steps[-1:] * 4)[:4] for steps in chances)),
        beams,
        20,
        layout,
        length_penalty=LengthPenalty(nm.tensor(alphas, "batch")),
        max_length=nm.tensor(limits, "batch"),
    )
    for row, (*_, place, ids, score) in enumerate(cases):
        assert result.ids.numpy()[row, place].tolist() == ids + [0] * (20 - len(ids))
        close(result.scores.numpy()[row, place], score, 1e-3)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("beams", FAULTS)
def test_stopping_and_preselection_lose_nothing(beams, layout):
    assert_right(FAULTS[beams], beams, LAYOUTS[layout])


def test_unfilled_places_keep_a_lone_row_going():
    assert_right(FAULTS[2][1:2], 2, None)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_filtered_token_never_comes_back(layout):
    result = by_step([[[0, 1, 2, 5, 4]]], 3, 4, LAYOUTS[layout], top_k=2, length_penalty=None)
    assert set(result.ids.numpy().ravel()) == {3, 4}
    close(result.scores, [[-1.4661, -2.4661, -2.4661]], 1e-3)


def test_ties_go_to_the_lower_parent_then_the_lower_token():
    result = by_step(np.zeros((1, 2, 3)), 4, layout=SPLIT, eos_id=None)
    assert result.ids.numpy()[0].tolist() == [[0, 0], [0, 1], [0, 2], [1, 0]]


@pytest.mark.parametrize(
    ("settings", "steps"),
    [({}, 2), ({"stop_early": False}, 9), ({"length_penalty": lambda total, n: total}, 9)],
)
def test_stops_early_only_where_that_is_sound_and_wanted(settings, steps):
    seen = set()

    def note(log_probs, ids, count):
        seen.add(int(count))
        return log_probs

    by_step(logs([[0.01, 0.97, 0.01, 0.01]]), 2, 9, logits_hook=note, **settings)
    assert len(seen) == steps


def test_a_hook_sees_the_ids_and_only_lowers():
    def hook(log_probs, ids, count):
        used = nm.reduce_any(ids == nm.range(log_probs.shape["vocab"]), "length")
        return nm.where(used, -math.inf, log_probs + 5)

    result = by_step(
        logs([[0.5, 0.3, 0.2]]),
        1,
        4,
        SPLIT,
        eos_id=None,
        pad_id=9,
        logits_hook=hook,
        max_length=3,
        length_penalty=None,
    )
    assert result.ids.numpy().tolist() == [[[0, 1, 2, 9]]]
    close(result.scores, [[math.log(0.03)]])


def test_noise_picks_by_probability_and_stays_out_of_the_totals():
    chances = np.array([0.5, 0.3, 0.2])
    settings = {"eos_id": None, "temperature": 1.0, "seed": 3}
    result = by_step(logs(*[[chances]] * 3000), 1, layout=SPLIT, **settings)
    ids = result.ids.numpy().ravel()
    # The 99.9th percentile of chi-square with 2 degrees of freedom.
    assert ((np.bincount(ids) - chances * 3000) ** 2 / (chances * 3000)).sum() < 13.8
    close(result.scores, np.log(chances[ids])[:, None])
    steep = by_step(logs(*[[chances[::-1]]] * 20), 1, diversity_rate=50.0, **settings)
    assert set(steep.ids.numpy().ravel()) == {2}


@pytest.mark.parametrize("one_pool", [False, True])
def test_logits_states_steps_and_gradients_belong_to_the_returned_ids(one_pool):
    tables, asked = normal(3, STATES, 4) * 2, ("logits", "state", "first_state", "steps")

    def search(table):
        step_fn, start, first = automaton(table)

        def with_extras(step, tokens, state):
            logits, number = step_fn(step, tokens, state["number"])
            return logits, state | {"number": number}

        state = {"number": first, "shared": nm.ones(table.shape[:1], "bool"), "note": "kept"}
        options = {f"return_{name}": True for name in asked} | {"keep_finished_in_beam": one_pool}
        result = beam_search(
            with_extras, start, state, **sizes(3, 5), eos_id=1, pad_id=PAD, **options
        )
        tree = nm.layers.gather_tree(result.step_ids, result.parent_ids, eos_id=1, pad_id=PAD)
        return (
            result,
            tree,
            nm.gradients(nm.reduce_sum(result.scores) + nm.reduce_sum(result.logits), [table])[0],
        )

    result, tree, gradient = run(search, nm.tensor(tables, "batch state vocab"), **SPLIT)
    assert result.state["shared"].shape.names == ("batch",) and result.state["note"] == "kept"
    close(result.first_state["number"], np.full((3, 3), 3))
    logits, states, slopes = np.zeros((3, 3, 5, 4)), np.zeros((3, 3)), np.zeros(tables.shape)
    for row, beam in np.ndindex(3, 3):
        ids = result.ids.numpy()[row, beam, : result.lengths.numpy()[row, beam]]
        for n, token in enumerate(ids):
            states[row, beam] = state = state_after(ids[:n])
            logits[row, beam, n] = tables[row, state] * sharpness(n)
            slope = np.eye(4)[token] - np.exp(reference.log_softmax(logits[row, beam, n]))
            slopes[row, state] += (1 + reference.scorer()(slope, len(ids))) * sharpness(n)
    close(result.logits, logits)
    close(result.state["number"], states)
    close(gradient, slopes, 1e-4)
    if one_pool:
        assert [sorted(row) for row in tree.numpy().tolist()] == [
            sorted(row) for row in result.ids.numpy().tolist()
        ]


def test_a_cache_follows_its_parents_as_plain_tensors_do():
    heads, kv, length = nm.dims(heads=2, kv=3, length=6)
    table, out = (
        nm.tensor(normal(5, 2, 3), "vocab heads kv"),
        nm.tensor(normal(2, 3, 5, seed=1), "heads kv vocab"),
    )

    def search(start, form):
        def step_fn(step, tokens, state):
            x = nm.gather(table, tokens, "vocab")
            cache = (KVCache(*state) if form == "tensors" else state).updated(step, x, -x)
            seen = nm.range(cache.memory_dim) <= step
            memory = (
                cache.memory(seen)[:4]
                if form == "memory"
                else (cache.keys, cache.values, cache.memory_dim, seen)
            )
            mixed = nm.layers.attention(x, *memory[:3], kv, memory[3])
            return nm.einsum([mixed, out]), cache[:2] if form == "tensors" else cache

        cache = KVCache.empty(start.shape, heads, length, kv)
        return beam_search(
            step_fn, start, cache[:2] if form == "tensors" else cache, **sizes(3, 6), eos_id=None
        )

    start = nm.tensor([0, 3], "batch")
    expected = run(search, start, "tensors", mesh=None)
    for form, layout in {"memory": "length:x", "keys": "beam:x"}.items():
        result = run(search, start, form, mesh="x:2", layout=layout)
        close(result.ids, expected.ids.numpy(), 0)
        close(result.scores, expected.scores.numpy())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"diversity_rate": -1}, "diversity_rate"),
        ({"max_length": 0}, "max_length.*None turns it off"),
        ({"max_length": nm.tensor(0)}, "max_length.*None turns it off"),
        ({"top_p": nm.tensor(0.0)}, "top_p.*None turns it off"),
        ({"eos_id": 4}, "eos_id 4 is outside vocab=4"),
        ({"prompt_lengths": nm.tensor([1], "batch")}, "no prompt"),
    ],
)
def test_senseless_settings(settings, message):
    with pytest.raises(nm.Error, match=message):
        by_step(np.zeros((1, 2, 4)), 2, **settings)


def test_nan_logits_are_an_error():
    with pytest.raises(nm.Error, match="NaN"):
        by_step([[[0, 0, 0], [0, math.nan, 0]]], 2, layout=SPLIT)
