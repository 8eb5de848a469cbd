import numpy as np
import pytest
import tensorflow as tf

import namedmesh as nm
from tests.helpers import close, normal, run

N, M = nm.dims(n=5, m=3)


def test_entering_a_scope_again_shares():
    def twice(x):
        ys = []
        for name in ("a", "a", "b"):
            with nm.scope("outer"), nm.scope(name):
                ys.append(nm.layers.dense(x, M, use_bias=False))
        return ys

    mesh = nm.Mesh()
    first, again, other = mesh.compile(twice)(nm.ones([N]))
    assert list(mesh.variables) == ["outer/a/dense/kernel", "outer/b/dense/kernel"]
    assert (first.numpy() == again.numpy()).all() and (first.numpy() != other.numpy()).all()


@pytest.mark.parametrize("mesh", [None, "x:2"])
def test_reads_follow_program_order(mesh):
    def sequence():
        before = nm.get_variable("w", [N], 1)
        nm.assign(before, before * 3)
        nm.assign_add(before, 1)
        return before, nm.get_variable("w", [N])

    before, after = run(sequence, mesh=mesh, layout="n:x")
    close(before, [1] * 5)
    close(after, [4] * 5)


def test_eager_training_needs_no_mesh_and_keeps_no_history():
    x = nm.tensor(normal(20, 5), "batch n")
    y, optimizer = nm.reduce_sum(x, "n"), nm.optimizers.SGD(0.2)

    def loss():
        return nm.reduce_mean(nm.square(nm.layers.dense(x, [], "n") - y))

    assert float(loss()) == float(loss()) > 1
    for _ in range(60):
        optimizer.minimize(loss())
    kernel = nm.get_variable("dense/kernel", [N])
    close(kernel, np.ones(5), 1e-2)
    assert kernel.node is None


@pytest.mark.parametrize(
    ("initializer", "expected"),
    [
        (2, np.full((5, 3), 2)),
        (normal(5, 3), normal(5, 3)),
        (nm.tensor(normal(3, 5), "m n"), normal(3, 5).T),
        (tf.ones_initializer(), np.ones((5, 3))),
        (lambda shape, dtype: np.eye(*shape), np.eye(5, 3)),
    ],
)
def test_kinds_of_initializer(initializer, expected):
    close(
        run(lambda: nm.get_variable("w", [N, M], initializer), mesh="x:2", layout="n:x"), expected
    )


def test_an_unseeded_tensorflow_initializer_follows_the_mesh_seed():
    def get():
        return nm.get_variable("w", [N, M], tf.random_normal_initializer())

    first = run(get, seed=1).numpy()
    close(run(get, mesh="x:2", layout="n:x", seed=1), first, 0)
    assert (run(get, seed=2).numpy() != first).all()


def test_half_precision_activations_update_a_float32_variable():
    def step():
        w = nm.get_variable("w", [N], 1, nm.VariableDType("float32", "bfloat16"))
        nm.optimizers.SGD(1e-4).minimize(nm.reduce_sum(w))
        return w

    mesh = nm.Mesh("x:2", "n:x")
    assert mesh.compile(step)().dtype == tf.bfloat16
    close(mesh.variables["w"], [1 - 1e-4] * 5, 1e-7)


@pytest.mark.parametrize("mesh", [None, "x:2"])
def test_an_interceptor_trains_its_own_variables_in_place_of_the_model(mesh):
    def adapted(name, value):
        return nm.stop_gradient(value) + nm.get_variable("delta", value.shape, 0)

    def step():
        with nm.intercept_variables(adapted):
            nm.optimizers.SGD(0.5, momentum=0.9).minimize(
                nm.reduce_sum(nm.get_variable("w", [N], 3))
            )
            return nm.get_variable("w", [N])

    close(run(step, mesh=mesh, layout="n:x"), [2.5] * 5)


def test_batch_norm_keeps_moving_statistics_of_the_whole_batch():
    def normalised(x, training):
        return nm.layers.batch_norm(x, "m", training, momentum=0.5)

    x, compiled = normal(5, 3), nm.Mesh("x:2", "n:x").compile(normalised)
    compiled(nm.tensor(x, "n m"), True)
    close(
        compiled(nm.tensor(x, "n m"), False),
        (x - x.mean(0) / 2) / np.sqrt((1 + x.var(0)) / 2 + 1e-5),
    )
