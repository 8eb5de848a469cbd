import itertools
import json
from pathlib import Path

import gin
import numpy as np
import pytest

import namedmesh as nm
from namedmesh.placement import HierarchicalTiling, ring_order, tile_2d

CASES = json.loads((Path(__file__).parent / "cases.json").read_text())
FUNCTIONS = {
    "tile_2d": tile_2d,
    "hierarchical_tiling": HierarchicalTiling,
    "spec_to_mesh_shape": HierarchicalTiling.spec_to_mesh_shape,
}


def pairs(shape):
    return [[axis.name, axis.size] for axis in shape]


def steps(cells):
    """The length of each step of a ring, the one home last."""
    cells = np.array(cells)
    return np.abs(np.roll(cells, -1, axis=0) - cells).sum(axis=1).tolist()


@pytest.mark.parametrize(("name", "case"), [(n, case) for n in FUNCTIONS for case in CASES[n]])
def test_the_reference_outputs(name, case):
    arguments = dict(case)
    shape, order = arguments.pop("mesh_shape"), arguments.pop("logical_to_physical", None)
    result = FUNCTIONS[name](**arguments)
    if order is None:
        assert pairs(result) == shape
    else:
        assert (pairs(result.mesh_shape), result.logical_to_physical) == (shape, order)


@pytest.mark.parametrize(
    ("name", "case"), [(name, case) for name in FUNCTIONS for case in CASES["must_reject"][name]]
)
def test_the_reference_rejections(name, case):
    with pytest.raises(nm.Error):
        FUNCTIONS[name](**case)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tile_2d([4, 4, 2, 2], [2, 2]), "Use HierarchicalTiling"),
        (lambda: tile_2d([4, 4, 2], [2.0, 2]), "integers"),
        (lambda: tile_2d([4, 4, 2], [2, 2], "x", "x"), "twice"),
        (lambda: tile_2d([10**6, 10**6, 1], [1, 1]), "more than 1,048,576"),
        (lambda: HierarchicalTiling([], [4]), "a spec is like"),
        (lambda: HierarchicalTiling([("a", [2]), ("b", None)], [4]), "only the first"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(nm.Error, match=message):
        call()


def test_ring_order_of_small_grids():
    assert ring_order(4, 3) == [
        *((0, 0), (0, 1), (0, 2), (1, 2), (1, 1), (2, 1)),
        *((2, 2), (3, 2), (3, 1), (3, 0), (2, 0), (1, 0)),
    ]
    assert ring_order(3, 4) == [(row, column) for column, row in ring_order(4, 3)]
    assert ring_order(3, 3)[:7] == [(0, 0), (0, 1), (0, 2), (1, 2), (1, 1), (1, 0), (2, 0)]


def test_every_ring_that_can_close_steps_between_neighbours():
    for rows, columns in itertools.product(range(1, 12), repeat=2):
        cells = ring_order(rows, columns)
        assert sorted(cells) == list(np.ndindex(rows, columns))
        *path, home = steps(cells)
        assert path == [1] * len(path)
        assert home == 1 or rows * columns % 2 or min(rows, columns) == 1


def test_random_tilings_are_permutations_whose_tiles_are_rings():
    random = np.random.default_rng(0)
    for _ in range(60):
        tile, tiles, cores = (
            random.integers(1, 5, 2),
            random.integers(1, 4, 2),
            random.integers(1, 3),
        )
        shape = [*(tile * tiles), cores]
        order = tile_2d(shape, tile, cores_name="cores").logical_to_physical
        assert sorted(order) == list(range(np.prod(shape)))
        assert tile_2d([*shape[:2], 1, cores], tile).logical_to_physical == order
        if tile.min() > 1 and tile.prod() % 2 == 0:
            for ring in np.reshape(order, (-1, tile.prod(), cores))[:, :, 0]:
                assert set(steps(np.transpose(np.unravel_index(ring, shape)))) == {1}

        boxes = random.integers(1, 4, (3, random.integers(1, 5)))
        tiling = HierarchicalTiling(
            list(zip("abc", [None, *boxes[1:]], strict=True)), boxes.prod(0)
        )
        assert sorted(tiling.logical_to_physical) == list(range(boxes.prod()))
        assert list(tiling.mesh_shape.sizes) == boxes.prod(1).tolist()


def test_gin_can_call_each():
    gin.parse_config("""
        tile_2d.physical_shape = [2, 2, 1]
        tile_2d.tile_shape = [1, 1]
        SPEC = [("data", None), ("model", [1, 1, 2])]
        HierarchicalTiling.spec = %SPEC
        HierarchicalTiling.physical_shape = [2, 2, 2]
        HierarchicalTiling.spec_to_mesh_shape.spec = %SPEC
        spec_to_mesh_shape.num_processors = 16
    """)
    try:
        assert tile_2d().logical_to_physical == [0, 1, 3, 2]
        assert pairs(HierarchicalTiling().mesh_shape) == [["data", 4], ["model", 2]]
        assert pairs(HierarchicalTiling.spec_to_mesh_shape()) == [["data", 8], ["model", 2]]
    finally:
        gin.clear_config()
