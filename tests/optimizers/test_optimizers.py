import numpy as np
import pytest

import namedmesh as nm
from namedmesh.optimizers import SGD, AdamW, warmup_cosine, warmup_linear
from tests.helpers import close, normal

N = nm.Dimension("n", 5)
START = normal(2, 5)


def adamw(rates, decay, clip=np.inf):
    w, mean, square = np.float64(START), 0, 0
    for count, rate in enumerate(rates, 1):
        gradient = 4 * w**3
        gradient *= min(1, clip / np.linalg.norm(gradient))
        mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
        direction = mean / (1 - 0.9**count) / (np.sqrt(square / (1 - 0.999**count)) + 1e-8)
        w = w - rate * (direction + decay * w)
    return w


def momentum(rate, decay):
    w, velocity = np.float64(START), 0
    for _ in range(4):
        velocity = decay * velocity + 4 * w**3
        w = w - rate * velocity
    return w


def train(optimizer, mesh, variables=None):
    def step():
        with nm.scope("model"):
            ws = [
                nm.get_variable(name, [N], start) for name, start in zip("ab", START, strict=True)
            ]
            fixed = nm.get_variable("fixed", [], 1, trainable=False)
            optimizer.minimize(sum(nm.reduce_sum(w**4) for w in ws) * fixed, variables)
            return [nm.get_variable(name, [N]) for name in "ab"]

    step = nm.Mesh(mesh, "n:x").compile(step) if mesh else step
    return np.array([[w.numpy() for w in step()] for _ in range(4)][-1])


@pytest.mark.parametrize("mesh", [None, "x:1", "x:3,idle:2"])
@pytest.mark.parametrize(
    ("optimizer", "expected"),
    [
        (SGD(0.1), momentum(0.1, 0)),
        (SGD(0.1, momentum=0.5), momentum(0.1, 0.5)),
        (AdamW(0.1), adamw([0.1] * 4, 0.01)),
        (AdamW(0.1, weight_decay=0.5, decayed="*/b"), adamw([0.1] * 4, np.array([[0], [0.5]]))),
        (AdamW(warmup_linear(0.2, 2, 4), clip_norm=1.5), adamw([0.1, 0.2, 0.2, 0.1], 0.01, 1.5)),
    ],
)
def test_steps_match_numpy(optimizer, expected, mesh):
    close(train(optimizer, mesh), expected)


def test_only_chosen_variables_move():
    close(train(SGD(0.1), "x:2", "model/b"), [START[0], momentum(0.1, 0)[1]])


def test_cosine_schedule():
    steps = nm.tensor([0.0, 3, 4, 6, 8, 12, 99], "step")
    close(
        warmup_cosine(1.0, 4, 12, final=0.2)(steps), [0.25, 1, 1, 0.6 + 0.2 * 2**0.5, 0.6, 0.2, 0.2]
    )
