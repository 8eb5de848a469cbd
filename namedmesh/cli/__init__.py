"""The `namedmesh` command. Nothing here imports TensorFlow before the flags have been checked."""
