import numpy as np
import pytest
import tensorflow as tf

import namedmesh as nm
from tests.helpers import close, normal, run

N = nm.Dimension("n", 5)


@pytest.fixture(params=[None, "x:1", "x:2"])
def on(request):
    return lambda fn, *args: run(fn, *args, mesh=request.param, layout="n:x")


def test_the_condition_may_need_communication(on):
    def doubled(x):
        return nm.while_loop(
            lambda x, n: nm.reduce_sum(x) < 100, lambda x, n: (2 * x, n + 1), [x, 0]
        )

    for start, rounds in [(1.0, 5), (50.0, 0)]:
        x, count = on(doubled, nm.tensor([start] * 5, "n"))
        close(x, [start * 2**rounds] * 5)
        assert int(count) == rounds


def test_nested_loops_carry_nests_and_stop_at_the_limit(on):
    def nested(x):
        def outer(state):
            inner = nm.while_loop(lambda y: True, lambda y: y + nm.reduce_max(x), [state["y"]], 2)
            return {"y": inner[0], "none": None}

        return nm.while_loop(lambda _: True, outer, [{"y": x, "none": None}], max_iterations=3)[0][
            "y"
        ]

    close(on(nested, nm.tensor([0.0, 1, 2, 3, 4], "n")), np.arange(5) + 24)


def test_a_variable_in_the_body_is_made_once_and_its_updates_are_carried(on):
    def descend(x):
        def body(i):
            w = nm.get_variable("w", [N], 0)
            nm.optimizers.SGD(0.25).minimize(nm.reduce_sum(nm.square(w - x)))
            return i + 1

        nm.while_loop(lambda i: i < 3, body, [0])
        return nm.get_variable("w", [N])

    x = normal(5)
    close(on(descend, nm.tensor(x, "n")), x * 7 / 8)


def test_an_unnamed_layer_in_the_body_is_one_layer(on):
    def repeated(x):
        return nm.while_loop(lambda _: True, lambda x: nm.layers.dense(x, "n"), [x], 2)[
            0
        ], nm.get_variable("dense/kernel", [N.derive("n_in"), N])

    y, kernel = on(repeated, nm.tensor(normal(5), "n"))
    close(y, normal(5) @ kernel.numpy() @ kernel.numpy())


def test_a_check_that_fails_in_one_iteration_fails_the_call(on):
    def total(x):
        body = lambda i, s: (i + 1, s + nm.gather(x, 6 - 2 * i, "n"))  # noqa: E731
        return nm.while_loop(lambda i, _: i < 3, body, [0, 0.0])

    with pytest.raises(nm.Error, match="index 6"):
        on(total, nm.tensor(normal(5), "n"))


@pytest.mark.parametrize(
    ("condition", "body", "message"),
    [
        (lambda x: x < 1, lambda x: x, r"one boolean, not bool \[n=5\]"),
        (
            lambda x: True,
            lambda x: nm.reduce_sum(x),
            r"is float32 \[n=5\], but .* as float32 \[\]",
        ),
        (lambda x: True, lambda x: (x, x), "must return"),
    ],
)
def test_bad_loops(on, condition, body, message):
    with pytest.raises(nm.Error, match=message):
        on(lambda x: nm.while_loop(condition, body, [x], 1), nm.tensor(normal(5), "n"))


LAYERS = nm.Dimension("layers", 3)


@pytest.mark.parametrize("layout", [None, "", "layers:x", "n:x"])
def test_stacked_layers_have_their_own_variables_gradients_and_statistics(layout):
    def model(x):
        def layer(x, _):
            nm.assign_add(nm.get_variable("seen", [N], 0, trainable=False), x)
            return nm.tanh(nm.layers.dense(x, "n", use_bias=False)), None

        loss = nm.reduce_sum(nm.scan(layer, x, None, LAYERS, stack_variables=True)[0])
        kernels = nm.get_variable("dense/kernel", [LAYERS, N.derive("n_in"), N])
        return (
            kernels,
            nm.variable_gradients(loss)["dense/kernel"],
            nm.get_variable("seen", [LAYERS, N]),
        )

    kernels, gradient, seen = run(
        model, nm.tensor(normal(5), "n"), mesh=None if layout is None else "x:2", layout=layout
    )
    close(kernels, run(model, nm.tensor(normal(5), "n"))[0].numpy())
    assert len({kernel.tobytes() for kernel in kernels.numpy()}) == 3
    w, xs = tf.Variable(kernels.numpy()), [tf.constant(normal(5))]
    with tf.GradientTape() as tape:
        for layer in range(3):
            xs.append(tf.tanh(tf.linalg.matvec(w[layer], xs[-1], transpose_a=True)))
    close(gradient, tape.gradient(xs[-1], w))
    close(seen, xs[:3])


def test_second_derivative_through_a_loop_of_unknown_length(on):
    def derivatives(x):
        y = nm.while_loop(lambda y: nm.reduce_max(y) < 10, lambda y: y * x, [x], max_iterations=9)[
            0
        ]
        (first,) = nm.gradients(y, [x])
        return nm.gradients(first, [x])[0]

    x = np.float32([0.5, 1, 2, -1, 1.5])
    close(on(derivatives, nm.tensor(x, "n")), 12 * x**2)


def test_a_gradient_needs_max_iterations():
    with pytest.raises(nm.Error, match="max_iterations"):
        run(
            lambda x: nm.gradients(nm.while_loop(lambda y: y < 9, lambda y: 2 * y, [x])[0], [x]),
            nm.tensor(1.0),
        )


def test_only_the_branch_taken_assigns_prints_or_fails(on, capsys):
    def branch(x, which):
        def yes():
            nm.assign(nm.get_variable("w", [N], 0), nm.print(x, "taken {x}"))
            return 1

        def no():
            nm.assert_(x > 0, "not {positive}")
            return 2

        return nm.cond(which, yes, no), nm.get_variable("w", [N], 0)

    x = nm.tensor([1.0, 2, 3, 4, 0], "n")
    result, w = on(branch, x + 1, nm.tensor(False))
    assert int(result) == 2 and not w.numpy().any() and not capsys.readouterr().out
    result, w = on(branch, x, nm.tensor(True))
    assert int(result) == 1 and capsys.readouterr().out == "taken {x} [n=5]: [1. 2. 3. 4. 0.]\n"
    close(w, x.numpy())
    with pytest.raises(nm.Error, match="assert at .*: not {positive}"):
        on(branch, x, nm.tensor(False))


def test_a_custom_gradient_does_not_silently_drop_a_variable(on):
    @nm.custom_gradient
    def scaled(x):
        return x * nm.get_variable("w", [N], 1), lambda dy: dy

    with pytest.raises(nm.Error, match='"w".*argument'):
        on(lambda x: nm.variable_gradients(scaled(x)), nm.ones([N]))
