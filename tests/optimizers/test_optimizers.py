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


def test_inverse_square_root_schedule():
    close(nm.optimizers.inverse_sqrt(1.0, 4)(nm.tensor([0.0, 3, 15], "step")), [0.25, 1, 0.5])


@pytest.mark.parametrize("min_size", [2, 128])
def test_adafactor_matches_numpy(min_size):
    def step():
        w = nm.get_variable("w", [nm.Dimension("m", 2), N], START)
        nm.optimizers.Adafactor(0.1, min_dim_size_to_factor=min_size).minimize(w**4)

    mesh, w, squares = nm.Mesh("x:3,y:2", "n:x,m:y"), np.float64(START), 0
    for count in (1, 2, 3):
        mesh.compile(step)()
        squares += count**-0.8 * (16 * w**6 - squares)
        factored = np.outer(squares.mean(1), squares.mean(0)) / squares.mean()
        direction = 4 * w**3 / np.sqrt(factored if min_size == 2 else squares)
        w = w - 0.1 * direction / max(np.sqrt(np.mean(direction**2)), 1) * np.sqrt(np.mean(w**2))
    close(mesh.variables["w"], w, 1e-4)


def test_loss_scaling_keeps_tiny_float16_gradients_and_skips_overflows():
    def step(factor):
        w = nm.get_variable("w", [N], 0, nm.VariableDType("float32", "float16"))
        loss = nm.reduce_sum(nm.cast(w, "float32")) * factor
        SGD(2.0**30, momentum=0.5).minimize(loss, loss_scale=nm.optimizers.LossScale(period=2))

    mesh, seen = nm.Mesh("x:2", "n:x"), []
    compiled = mesh.compile(step)
    for factor in (2.0**-30, 100.0, 2.0**-30, 2.0**-30):
        compiled(nm.tensor(factor))
        seen.append((mesh.variables["w"].numpy()[4], float(mesh.variables["loss_scale/scale"])))
    assert seen == [(-1, 2**15), (-1, 2**14), (-2.5, 2**14), (-4.25, 2**15)]


def test_a_complex_variable_is_trained():
    def step():
        z = nm.get_variable("z", [], 0, "complex64")
        AdamW(0.1, weight_decay=0, clip_norm=5.0).minimize(nm.square(abs(z - (1 - 1j))))

    mesh = nm.Mesh()
    compiled = mesh.compile(step)
    for _ in range(150):
        compiled()
    assert abs(mesh.variables["z"].item() - (1 - 1j)) < 0.01
