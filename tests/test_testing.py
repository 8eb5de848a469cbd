import pytest
import tensorflow as tf

import namedmesh as nm
from tests.helpers import normal, run

X = nm.tensor(normal(4, 3), "a b")


def running_total(x, splittable):
    y = nm.exp(x)
    y = nm.slicewise(tf.cumsum, [y], splittable_dims=splittable)
    return nm.reduce_sum(nm.layers.dense(y, "b"), "b")


def test_check_layouts_passes_a_right_op_and_names_a_wrong_one():
    nm.testing.check_layouts(running_total, X, "b")
    line = running_total.__code__.co_firstlineno + 2
    with pytest.raises(AssertionError, match=f'"a:x", slicewise at test_testing.py:{line} '):
        nm.testing.check_layouts(running_total, X, "a")


def forward(x):
    y = nm.log(x)
    return nm.exp(y)


def backward(x):
    y = nm.sqrt(x - x)
    return nm.gradients(y * 0, [x])


def in_a_loop(x):
    def body(y):
        return nm.log(y * 1)

    return nm.while_loop(lambda _: True, body, [abs(x)], 5)


@pytest.mark.parametrize("mesh", [None, "x:2"])
@pytest.mark.parametrize(
    ("fn", "op", "offset"), [(forward, "log", 1), (backward, "sqrt", 1), (in_a_loop, "log", 2)]
)
def test_debug_nans_names_the_first(fn, op, offset, mesh):
    with pytest.raises(
        nm.Error,
        match=f"{op} at test_testing.py:{fn.__code__.co_firstlineno + offset}: the first NaN",
    ):
        run(nm.testing.debug_nans(fn), X, mesh=mesh, layout="b:x")


def test_debug_nans_does_not_look_at_padding():
    assert run(nm.testing.debug_nans(forward), abs(X), mesh="x:2", layout="b:x").shape == X.shape
