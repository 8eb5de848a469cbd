import numpy as np
import pytest

import namedmesh as nm
from tests.helpers import normal


@pytest.mark.parametrize(
    ("dtype", "rows", "error"),
    [
        ("int8", 1, 0.02),
        ("int8_weights", 3, 1e-4),
        ("int8_weights", 70, 1e-5),
        ("float16", 3, 2e-3),
    ],
)
def test_a_stored_matrix_multiplies_and_passes_gradients(dtype, rows, error):
    def layer(x):
        y = nm.layers.dense(x, nm.Dimension("out", 5), use_bias=False, weight_dtype=dtype)
        return y, nm.gradients(nm.reduce_sum(y), [x])[0]

    # Far beyond the range of float16.
    x, mesh = normal(rows, 33) * 1e6, nm.Mesh("x:2", "embed:x")
    y, slope = mesh.compile(layer)(nm.tensor(x, "batch embed"))
    kernel = np.float64(mesh.variables["dense/kernel"].numpy("embed out"))
    if dtype != "float16":
        kernel *= mesh.variables["dense/kernel_scale"].numpy()
    assert np.abs(y.numpy() - x @ kernel).max() < error * np.abs(x @ kernel).max()
    np.testing.assert_allclose(slope.numpy(), np.tile(kernel.sum(1), (rows, 1)), atol=1e-3)
