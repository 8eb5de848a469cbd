"""The ways in which parts combine."""

from __future__ import annotations

import math
from typing import Any

import tensorflow as tf

from namedmesh.core.dtypes import DType
from namedmesh.core.sharding import Reducer


def lowest(dtype: DType) -> Any:
    return -math.inf if dtype.is_floating else dtype.min


def highest(dtype: DType) -> Any:
    return math.inf if dtype.is_floating else dtype.max


def zero(dtype: DType) -> Any:
    return False if dtype.is_bool else 0


SUM = Reducer("sum", tf.reduce_sum, tf.add, zero)
PRODUCT = Reducer("product", tf.reduce_prod, tf.multiply, lambda dtype: 1)
MAX = Reducer("max", tf.reduce_max, tf.maximum, lowest)
MIN = Reducer("min", tf.reduce_min, tf.minimum, highest)
ANY = Reducer("any", tf.reduce_any, tf.logical_or, zero)
ALL = Reducer("all", tf.reduce_all, tf.logical_and, lambda dtype: True)
