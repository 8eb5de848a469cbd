"""Trains a gin-configured Transformer on a mesh."""

from __future__ import annotations

import os

from absl import flags

from namedmesh.cli import gin_config
from namedmesh.cli.quiet import start_tensorflow
from namedmesh.lowering.layout import Layout, parse_rules


def define_flags(values: flags.FlagValues) -> None:
    for define, name, text in (
        (flags.DEFINE_string, "model_dir", "Where the config and the model are saved. Required."),
        (flags.DEFINE_multi_string, "gin_file", "A gin file or a shipped name; by default demo"),
        (flags.DEFINE_multi_string, "gin_param", 'Overrides the files, as in "train.steps=100"'),
        (flags.DEFINE_string, "mesh_shape", 'Such as "x:4,y:2". Replaces the mesh and its layout.'),
        (flags.DEFINE_string, "layout", 'Such as "batch:x,heads:y". Replaces the layout.'),
    ):
        define(name, None, text, flag_values=values, module_name=__name__)


def run(values: flags.FlagValues) -> None:
    overrides = {}
    if values.layout is not None:
        parse_rules(values.layout)
        overrides["layout"] = values.layout
    if values.mesh_shape is not None:
        Layout(values.mesh_shape, values.layout or "")
        overrides = {"mesh_shape": values.mesh_shape, "layout": values.layout or ""}
    sources = gin_config.read(values.gin_file or ["demo"], values.gin_param or [])
    if not values.model_dir:
        raise flags.Error("--model_dir is required.")
    if os.path.isfile(values.model_dir):
        raise flags.Error(f"--model_dir {values.model_dir} is a file, not a folder.")

    start_tensorflow()
    from namedmesh.training.loop import train

    gin_config.apply(sources, {f"train.{name}": value for name, value in overrides.items()})
    train(os.path.expanduser(values.model_dir))
