"""Starts TensorFlow without its notices."""

from __future__ import annotations

import os


def start_tensorflow() -> None:
    """Set TF_CPP_MIN_LOG_LEVEL=0 to see them."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    import tensorflow  # noqa: F401
