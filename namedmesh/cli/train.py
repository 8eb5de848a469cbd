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
    if values.mesh_shape is not None:
        overrides = {"train.mesh_shape": values.mesh_shape, "train.layout": ""}
    if values.layout is not None:
        overrides["train.layout"] = values.layout
    sources = gin_config.read(values.gin_file or ["demo"], values.gin_param or [])
    known = gin_config.literals(sources) | overrides
    rules = parse_rules(known.get("train.layout") or "")
    if isinstance(known.get("train.mesh_shape"), str):
        Layout(known["train.mesh_shape"], rules)
    if not values.model_dir:
        raise flags.Error("--model_dir is required.")
    if os.path.isfile(values.model_dir):
        raise flags.Error(f"--model_dir {values.model_dir} is a file, not a folder.")

    start_tensorflow()
    from namedmesh.training.loop import train

    gin_config.apply(sources, overrides)
    train(os.path.expanduser(values.model_dir))
