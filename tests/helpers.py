from collections import Counter

import numpy as np
import tensorflow as tf

import namedmesh as nm
from namedmesh.runtime.slices import Slices, Tiling


def normal(*sizes, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).normal(size=sizes).astype(dtype)


def poisoned(mesh, x):
    """`x` on the mesh with NaN, -7 or True in its padding, which no result may show."""
    tiling = Tiling(mesh.processors, x.shape, mesh.layout.splits(x.shape))
    real = tiling.scattered(tf.ones(x.shape.sizes, tf.bool)).values
    poison = tf.cast(np.nan if x.dtype.is_floating else -7, x.dtype)
    values = []
    for device, keep, value in zip(
        mesh.devices, real, tiling.scattered(x.to_tf()).values, strict=True
    ):
        with tf.device(device):
            values.append(tf.constant(np.where(keep, value, poison), x.dtype))
    return nm.Tensor(x.shape, x.dtype, data=Slices(tiling, values))


def run(fn, *args, mesh="", layout="", **options):
    """Calls `fn` compiled, or eagerly if `mesh` is None."""
    if mesh is None:
        return fn(*args)
    mesh = nm.Mesh(mesh, layout, **options)
    return mesh.compile(fn)(*(poisoned(mesh, x) if isinstance(x, nm.Tensor) else x for x in args))


def kinds(report):
    return dict(Counter(each.kind for each in report.collectives))


def close(actual, expected, tolerance=1e-5):
    actual = actual.numpy() if isinstance(actual, nm.Tensor) else np.asarray(actual)
    assert actual.shape == np.shape(expected)
    np.testing.assert_allclose(
        actual.astype(np.float64),
        np.asarray(expected, np.float64),
        tolerance,
        tolerance,
        equal_nan=False,
    )
