import numpy as np
import pytest

import namedmesh as nm
from tests.helpers import close, run

LENGTH = nm.Dimension("length", 4)
SPLIT = {"mesh": "x:2,y:3", "layout": "batch:x,vocab:y"}


def sampler(probabilities, length=LENGTH, **settings):
    """Rows all get `probabilities[step]`."""
    with np.errstate(divide="ignore"):
        logits = nm.tensor(np.log(np.float32(probabilities)) + 7, "time vocab")

    def sample(start, seed=None):
        def step_fn(step, tokens, state):
            return nm.gather(logits, step, "time"), state

        return nm.layers.sample(step_fn, start, length_dim=length, seed=seed, **settings)

    return sample


def starts(count):
    return nm.zeros([nm.Dimension("batch", count)], "int32")


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, [0.1, 0.4, 0, 0.2, 0.3]),
        ({"temperature": 0.5}, [0.01, 0.16, 0, 0.04, 0.09]),
        ({"top_k": 3, "top_p": 0.75}, [0, 0.4, 0, 0, 0.3]),
        ({"temperature": nm.tensor(0.0), "top_k": nm.tensor(2)}, [0, 1, 0, 0, 0]),
    ],
)
def test_frequencies_scores_and_log_probs(settings, weights):
    probabilities, drawn_from = np.array([0.1, 0.4, 0, 0.2, 0.3]), np.divide(weights, sum(weights))
    result = run(sampler([probabilities] * 4, eos_id=None, **settings), starts(2000), **SPLIT)
    ids = result.ids.numpy()
    counts, expected = np.bincount(ids.ravel(), minlength=5), drawn_from * ids.size
    assert not counts[expected == 0].any()
    # The 99.9th percentile of chi-square with 3 degrees of freedom.
    assert ((counts - expected)[expected > 0] ** 2 / expected[expected > 0]).sum() < 16.3
    close(result.scores, np.log(probabilities[ids]).sum(1))
    close(result.log_probs, np.log(drawn_from[ids]))


def test_rows_end_on_their_own_and_any_layout_draws_the_same():
    sample = sampler([[0.3, 0.7]] * 4, eos_id=0, pad_id=-1)
    result = run(sample, starts(40), **SPLIT)
    close(result.ids, run(sample, starts(40)).ids.numpy(), 0)
    assert set(result.lengths.numpy()) == {1, 2, 3, 4} and not result.finished.numpy().all()
    for ids, score, length, finished, _ in zip(*(x.numpy() for x in result), strict=True):
        assert ids.tolist() == [1] * (length - finished) + [0] * int(finished) + [-1] * (4 - length)
        close(score, (length - finished) * np.log(0.7) + finished * np.log(0.3))


def test_a_row_depends_on_its_own_seed_alone():
    sample = sampler(np.ones((16, 256)), LENGTH.resized(16), eos_id=None)
    eight = run(sample, starts(8), nm.tensor(list(range(8)), "batch"), **SPLIT).ids.numpy()
    assert len({tuple(row) for row in eight}) == 8
    close(run(sample, starts(2), nm.tensor([5, 1], "batch")).ids, eight[[5, 1]], 0)
    close(sample(starts(1), nm.tensor([3], "batch")).ids, eight[[3]], 0)


@pytest.mark.parametrize("setting", [{"top_k": 0}, {"top_p": 0.0}, {"temperature": -1}])
def test_senseless_settings(setting):
    with pytest.raises(nm.Error, match=next(iter(setting))):
        run(sampler(np.ones((4, 3)), eos_id=None, **setting), starts(2))
