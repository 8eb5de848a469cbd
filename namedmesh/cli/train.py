"""Trains a gin-configured Transformer on a mesh."""

from __future__ import annotations

import os

from absl import flags

from namedmesh.cli import gin_config
from namedmesh.cli.quiet import start_tensorflow
from namedmesh.lowering.layout import Layout, is_auto, parse_rules
from namedmesh.placement import topology


def define_flags(values: flags.FlagValues) -> None:
    gin_config.define_flags(values, __name__)
    for name, text in (
        ("model_dir", "Where the config and the model are saved. Required."),
        ("mesh_shape", 'Such as "x:4,y:2". Replaces the mesh, its layout and its placement.'),
        ("layout", 'Such as "batch:x,heads:y", or "auto". Replaces the layout.'),
        ("topology", 'Such as "h100:1x8". The devices are put in the best order for it.'),
    ):
        flags.DEFINE_string(name, None, text, flag_values=values, module_name=__name__)


def run(values: flags.FlagValues) -> None:
    given = {f"train.{name}": values[name].value for name in ("mesh_shape", "layout", "topology")}
    overrides = (
        {"train.layout": "", "train.placement": None} if values["mesh_shape"].present else {}
    )
    overrides |= {name: value for name, value in given.items() if value is not None}
    sources = gin_config.read(values)
    known = gin_config.literals(sources) | overrides
    layout = known.get("train.layout") or ""
    rules = parse_rules("" if is_auto(layout) else layout)
    if isinstance(mesh_shape := known.get("train.mesh_shape"), str) and mesh_shape:
        processors = Layout(mesh_shape, rules).mesh_shape.size
        if values.topology is not None:
            topology(values.topology, processors)
    elif values["mesh_shape"].present:
        Layout("", rules)
    if not values.model_dir:
        raise flags.Error("--model_dir is required.")
    if os.path.isfile(values.model_dir):
        raise flags.Error(f"--model_dir {values.model_dir} is a file, not a folder.")

    start_tensorflow()
    from namedmesh.training.loop import train

    gin_config.apply(sources, overrides)
    train(os.path.expanduser(values.model_dir))
