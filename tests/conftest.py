import os

import pytest

import namedmesh  # noqa: F401 - its allocator settings must come before TensorFlow starts

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")


def pytest_configure():
    import tensorflow as tf

    tf.config.set_visible_devices([], "GPU")
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 4)


@pytest.fixture(autouse=True)
def no_eager_variables():
    import namedmesh as nm

    nm.reset_eager_state()
