import numpy as np
import pytest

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
