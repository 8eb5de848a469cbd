"""Checkpoints: a folder with TensorFlow's sliced files and a manifest that names dimensions."""

from __future__ import annotations

import functools
import json
import os
import uuid
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from namedmesh.core.dimensions import Dimension, Shape
from namedmesh.core.errors import Error
from namedmesh.core.variables import Patterns, matching
from namedmesh.runtime.slices import Box, Slices, Tiling

if TYPE_CHECKING:
    from namedmesh.runtime.mesh import Mesh

FORMAT_VERSION = 1
MANIFEST = "manifest.json"


def exists(path: str) -> bool:
    return bool(tf.io.gfile.exists(os.path.join(path, MANIFEST)))


def save(mesh: Mesh, path: str, patterns: Patterns) -> None:
    """Replacing the manifest is the one step that makes a checkpoint, so a crash loses nothing."""
    described, names, specs, parts = {}, [], [], []
    for name in matching(mesh.variables, patterns):
        x = mesh.variables[name]
        assert isinstance(x.data, Slices)
        dims = [[dim.name, dim.size, dim.ancestors] for dim in x.shape]
        described[name] = {"dims": dims, "dtype": x.dtype.name}
        for processor in x.data.tiling.owners():
            names.append(name)
            specs.append(_slice_spec(x.shape, x.data.tiling.box(processor)))
            parts.append(x.data.part(processor))
    manifest = {
        "format_version": FORMAT_VERSION,
        "files": f"variables-{uuid.uuid4().hex}",
        "seed": mesh.seed,
        "call_counts": mesh.call_counts,
        "variables": described,
    }
    replaced = _manifest(path)["files"] if exists(path) else None
    prefix = os.path.join(path, str(manifest["files"]))
    try:
        tf.io.gfile.makedirs(path)
        if names:
            tf.raw_ops.SaveV2(
                prefix=prefix, tensor_names=names, shape_and_slices=specs, tensors=parts
            )
        with tf.io.gfile.GFile(f"{prefix}.json", "w") as file:
            json.dump(manifest, file, indent=1)
        tf.io.gfile.rename(f"{prefix}.json", os.path.join(path, MANIFEST), overwrite=True)
    except tf.errors.OpError as cause:
        raise Error(f"cannot write a checkpoint to {path}: {cause.message}") from None
    for file in tf.io.gfile.listdir(path):
        if file.split(".")[0] == replaced:
            tf.io.gfile.remove(os.path.join(path, file))


def restore(mesh: Mesh, path: str, patterns: Patterns) -> None:
    """Everything is checked and read before any variable changes."""
    manifest = _manifest(path)
    prefix = os.path.join(path, manifest["files"])
    wanted, mismatches = {}, []
    for name in matching(manifest["variables"], patterns):
        saved = manifest["variables"][name]
        shape = Shape(Dimension(dim, size, tuple(older)) for dim, size, older in saved["dims"])
        dtype, known = tf.as_dtype(saved["dtype"]), mesh.variables.stored.get(name)
        if known and (known.tiling.shape, known.dtype) != (shape, dtype):
            here = f"{known.dtype.name} {known.tiling.shape}"
            mismatches.append(f'"{name}" is {dtype.name} {shape} there but {here} here')
        tiling = (
            known.tiling if known else Tiling(mesh.processors, shape, mesh.layout.splits(shape))
        )
        wanted[name] = tiling, dtype
    if mismatches:
        raise Error(f"the checkpoint {path} does not fit this mesh: {'; '.join(mismatches)}.")
    try:
        values = {
            name: tiling.filled(functools.partial(_read, prefix, name, tiling.shape, dtype), dtype)
            for name, (tiling, dtype) in wanted.items()
        }
    except tf.errors.OpError as cause:
        raise Error(f"the checkpoint {path} is damaged: {cause.message}") from None
    for name, slices in values.items():
        mesh.variables.put(name, slices)
    if patterns is None:
        mesh.seed, mesh.call_counts = manifest["seed"], manifest["call_counts"]


def _manifest(path: str) -> Any:
    if not exists(path):
        raise Error(f"there is no checkpoint at {path}: it has no {MANIFEST}.")
    try:
        with tf.io.gfile.GFile(os.path.join(path, MANIFEST)) as file:
            manifest = json.load(file)
        version = manifest["format_version"]
    except (ValueError, KeyError, TypeError) as cause:
        raise Error(f"{MANIFEST} in {path} is damaged or not namedmesh's: {cause!r}") from None
    if version != FORMAT_VERSION:
        raise Error(f"the checkpoint {path} has format {version}. Upgrade namedmesh to read it.")
    return manifest


def _slice_spec(shape: Shape, box: Box) -> str:
    sizes = tuple(edge.stop - edge.start for edge in box)
    if sizes == shape.sizes:
        return ""
    extents = ":".join(f"{edge.start},{size}" for edge, size in zip(box, sizes, strict=True))
    return f"{' '.join(map(str, shape.sizes))} {extents}"


def _read(prefix: str, name: str, shape: Shape, dtype: tf.DType, box: Box) -> np.ndarray:
    spec = _slice_spec(shape, box)
    (part,) = tf.raw_ops.RestoreV2(
        prefix=prefix, tensor_names=[name], shape_and_slices=[spec], dtypes=[dtype]
    )
    return np.asarray(part)
