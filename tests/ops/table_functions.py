"""Rows for the rest of the elementwise set, complex numbers and users' own functions."""

import numpy as np
import tensorflow as tf

import namedmesh as nm
from tests.ops.table import ABC, BC, case, flat, ints, real, same


def np_elu(x, alpha=1.0):
    return np.where(x > 0, x, alpha * np.expm1(x))


for name, source, numpy, tensorflow in [
    ("reciprocal", real("b c", 0.5, 2), np.reciprocal, tf.math.reciprocal),
    ("log1p", real("b c", -0.5, 2), np.log1p, tf.math.log1p),
    ("tan", real("b c", -1, 1), np.tan, tf.tan),
    ("asin", real("b c", -0.9, 0.9), np.arcsin, tf.asin),
    ("acos", real("b c", -0.9, 0.9), np.arccos, tf.acos),
    ("atan", BC, np.arctan, tf.atan),
    ("sinh", BC, np.sinh, tf.sinh),
    ("cosh", BC, np.cosh, tf.cosh),
    ("ceil", BC, np.ceil, flat),
    ("round", BC, np.round, flat),
    ("softplus", BC, lambda x: np.logaddexp(x, 0), tf.math.softplus),
    ("elu", BC, np_elu, tf.nn.elu),
    ("selu", BC, lambda x: 1.050701 * np_elu(x, 1.6732632), tf.nn.selu),
    ("leaky_relu", BC, lambda x: np.maximum(x, 0.2 * x), tf.nn.leaky_relu),
    (
        "mish",
        BC,
        lambda x: x * np.tanh(np.logaddexp(x, 0)),
        lambda x: x * tf.tanh(tf.math.softplus(x)),
    ),
]:
    case(name, [source], "b c", getattr(nm, name), numpy, tensorflow)


def complex_case(name, named, numpy, tensorflow):
    """A function of x + iy, seen through a mixture of its real and imaginary parts."""

    def through(fn, make, real_part, imaginary_part):
        def mixed(x, y):
            z = fn(make(x, y))
            return real_part(z) + 2 * imaginary_part(z)

        return mixed

    case(
        name,
        [real("a b c", -1, 1)] * 2,
        "a b c",
        through(named, nm.complex, nm.real, nm.imag),
        through(numpy, lambda x, y: x + 1j * y, np.real, np.imag),
        through(tensorflow, tf.complex, tf.math.real, tf.math.imag),
    )


def user_function(x, w):
    return tf.math.cumprod(x, 1) * w


def in_python(x, w):
    return tf.py_function(user_function, [x, w], x.dtype)


# fmt: off
same("atan2", [BC, real("c")], "b c", nm.atan2, lambda xp, y, x: xp.arctan2(y, x))
same("clip_by_value", [BC], "b c", lambda x: nm.clip_by_value(x, -1, 0.5), lambda xp, x: xp.clip(x, -1, 0.5))
case("is_nan", [BC], "b c", lambda x: nm.is_nan(nm.sqrt(x)), lambda x: x < 0)
case("is_inf", [ints("b c", 2)], "b c", lambda x: nm.is_inf(1 / x), lambda x: x == 0)
case("reduce_prod", [BC], "b", lambda x: nm.reduce_prod(nm.relu(x + 1), "c"),
     lambda x: np.maximum(x + 1, 0).prod(1), lambda x: tf.reduce_prod(tf.nn.relu(x + 1), 1))
complex_case("complex", lambda z: nm.exp(z * 1j) / (z + 3), lambda z: np.exp(z * 1j) / (z + 3), lambda z: tf.exp(z * 1j) / (z + 3))
complex_case("conj", lambda z: nm.conj(z) * z * z, lambda z: np.conj(z) * z * z, lambda z: tf.math.conj(z) * z * z)
complex_case("real", nm.real, np.real, tf.math.real)
complex_case("imag", nm.imag, np.imag, tf.math.imag)
complex_case("abs of complex", abs, abs, abs)
complex_case("einsum of complex", lambda z: z * nm.einsum([z, z], "a"), lambda z: z * (z * z).sum((1, 2), keepdims=True),
             lambda z: z * tf.reduce_sum(z * z, (1, 2), keepdims=True))
complex_case("fft", lambda z: nm.fft(z, "b c") / 4, lambda z: np.fft.fft2(z) / 4, lambda z: tf.signal.fft2d(z) / 4)
complex_case("ifft", lambda z: nm.ifft(z, "c a b"), np.fft.ifftn, tf.signal.ifft3d)
for compiled, function in [(True, user_function), (False, in_python)]:
    case(f"slicewise compiled={compiled}", [real("a b c", 0.5, 1.5), real("c")], "a b c",
         lambda x, w, function=function: nm.slicewise(function, [x, w], splittable_dims="a c"),
         lambda x, w: np.cumprod(x, 1) * w, user_function)
same("slicewise reducing", [ABC], "a c", lambda x: nm.slicewise(lambda x: tf.norm(x, axis=1), [x], "a c", splittable_dims="a b c"),
     lambda xp, x: xp.sqrt(xp.sum(x * x, 1)))
# fmt: on
