"""Gin files and bindings: checked for syntax at once, applied when the models are loaded."""

from __future__ import annotations

import tokenize
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import gin
from absl import flags
from gin import config_parser

from namedmesh import configs
from namedmesh.core.errors import Error
from namedmesh.training.text_files import read_text

# A name for messages, and gin text.
Source = tuple[str, str]


class _SyntaxOnly(config_parser.ParserDelegate):
    def configurable_reference(self, scoped_configurable_name: str, evaluate: bool) -> None:
        return None

    def macro(self, macro_name: str) -> None:
        return None


def _find(name: str) -> Path:
    for path in (Path(name).expanduser(), configs.FOLDER / name, configs.FOLDER / f"{name}.gin"):
        if path.is_file():
            return path
    shipped = sorted(path.stem for path in configs.FOLDER.glob("*.gin"))
    raise flags.Error(f"--gin_file {name} is neither a file nor one of the shipped {shipped}.")


def define_flags(values: flags.FlagValues, module_name: str) -> None:
    for name, text in (
        ("gin_file", "A gin file or a shipped name; by default demo"),
        ("gin_param", 'Overrides the files, as in "train.steps=100"'),
    ):
        flags.DEFINE_multi_string(name, None, text, flag_values=values, module_name=module_name)


def read(values: flags.FlagValues) -> list[Source]:
    files, bindings = values.gin_file or ["demo"], values.gin_param or []
    sources = [(str(path), read_text(path)) for path in map(_find, files)]
    return sources + [(f"--gin_param {binding!r}", binding.strip()) for binding in bindings]


def literals(sources: Sequence[Source]) -> dict[str, Any]:
    """Checks the syntax, and returns the plain values that the sources are sure to bind."""
    values: dict[str, Any] = {}
    for name, text in sources:
        try:
            statements = list(config_parser.ConfigParser(text, _SyntaxOnly()))
        except (SyntaxError, tokenize.TokenError) as cause:
            raise Error(
                f'{name}: {cause}. Write name.setting = value, with text in "quotes".'
            ) from None
        for each in statements:
            if isinstance(each, config_parser.IncludeStatement):
                values.clear()
            elif isinstance(each, config_parser.BindingStatement) and not each.scope:
                values[f"{each.selector}.{each.arg_name}"] = each.value
    return values


def apply(sources: Sequence[Source], overrides: Mapping[str, Any]) -> None:
    gin.add_config_file_search_path(str(configs.FOLDER))
    for name, text in sources:
        try:
            gin.parse_config(text)
        except (ValueError, SyntaxError, OSError, ImportError) as cause:
            raise Error(f"{name}: {' '.join(str(cause).split())}") from None
    for setting, value in overrides.items():
        gin.bind_parameter(setting, value)
