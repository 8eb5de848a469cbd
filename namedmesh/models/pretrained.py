"""Pretrained models: the Transformer with a checkpoint's settings, weights and tokenizer."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable, Sequence
from typing import Any

from namedmesh.core.dimensions import Dimension
from namedmesh.core.errors import Error
from namedmesh.core.graph import require_tensor
from namedmesh.core.primitives import where
from namedmesh.core.tensor import Tensor, placeholder
from namedmesh.layers.decoding.settings import count_setting
from namedmesh.layers.stored import checked_weight_dtype
from namedmesh.models.families import family_of
from namedmesh.models.families.config import Blueprint, Config
from namedmesh.models.files import ModelFiles
from namedmesh.models.generation import Generator, Hypothesis, Text
from namedmesh.models.search import Search
from namedmesh.models.transformer import Transformer
from namedmesh.models.weights import read_variables
from namedmesh.ops import creation
from namedmesh.ops.reductions import reduce_max
from namedmesh.runtime.mesh import Mesh


class Pretrained(Transformer):
    """What `load` returns. Its variables are on `mesh`.

    An input has at most `max_positions` tokens. Decoding stops at any of `end_ids`, and without a
    prompt starts from `start_id`. Padding at the end of source ids is not attended to.
    """

    def __init__(
        self, files: ModelFiles, plan: Blueprint, tokens: Config, mesh: Mesh, **settings: Any
    ) -> None:
        # With every setting given, none can come from gin bindings meant for another model.
        parameters = inspect.signature(Transformer).parameters
        defaults = {name: each.default for name, each in parameters.items()}
        super().__init__(**defaults | plan.settings | settings)
        self.files, self.mesh, self.max_positions = files, mesh, plan.max_positions

        def ids(key: str) -> tuple[int, ...]:
            found = tokens.token_ids(key, plan.default_ids.get(key))
            return tuple(each for each in found if each < self.vocab.size)

        self.end_ids = ids("eos_token_id")
        self.pad_id = next(iter(ids("pad_token_id")), None)
        self.start_id = next(iter(ids(plan.start_key)), None)
        if self.has_source and self.start_id is None:
            raise tokens.refusal(plan.start_key, "the decoder needs a token to start from")
        self.generator = Generator(self)

    @functools.cached_property
    def tokenizer(self) -> Any:
        """From `tokenizers`: `encode(text).ids` and `decode(ids)`."""
        return self.files.tokenizer()

    def generate(
        self,
        texts: Sequence[Text],
        *,
        seed: int | Sequence[int] | None = None,
        batch_size: int | None = None,
        progress: Callable[[int], Any] | None = None,
        **settings: Any,
    ) -> list[list[Hypothesis]]:
        """For each text or list of token ids, its hypotheses, best first.

        The `settings` are those of `Search`, such as `beam_size`, `max_length` and `temperature`.
        A text's samples depend on `seed` and its place in the list, or on its own seed alone if
        there is a list of them. `progress(1)` is called for each text that is done.
        """
        search = Search.of(**settings)
        rows = self.generator.rows(texts, search, seed)
        return self.generator.generate(rows, search, batch_size, progress)

    def _source_lengths(self, source: Tensor, given: Tensor | None) -> Tensor | None:
        if given is not None or self.pad_id is None or require_tensor(source).dtype.is_floating:
            return given
        length = source.shape["source_length"]
        return reduce_max(where(source != self.pad_id, creation.range(length) + 1, 0), length)


def load(
    name_or_folder: str | os.PathLike[str],
    mesh: Mesh | None = None,
    dtype: str = "float32",
    *,
    name: str | None = None,
    revision: str | None = None,
    max_positions: int | None = None,
) -> Pretrained:
    """A T5, GPT-2 or Llama model from a folder or the Hugging Face Hub, with its weights on `mesh`.

    `dtype` is that of the matrices: "float32", "bfloat16", "float16", "int8" or "int8_weights".
    `name` scopes the variables. `max_positions` replaces the config's limit on an input's length.
    """
    mesh = Mesh() if mesh is None else mesh
    if not isinstance(mesh, Mesh):
        raise Error(f"the second argument must be a Mesh, not {mesh!r}.")
    checked_weight_dtype(dtype)
    files = ModelFiles(name_or_folder, revision)
    config = Config(files.json("config.json"))
    blueprint = family_of(config)
    # A setting that is not supported is found before any weight is downloaded.
    blueprint(config, ())
    tensors = files.tensors()
    plan = blueprint(config, tensors)
    plan.require_covers(tensors)
    if max_positions is not None:
        learned = plan.settings["positions"] == "learned"
        if count_setting("max_positions", max_positions, 1) > plan.max_positions and learned:
            raise Error(
                f"max_positions exceeds the {plan.max_positions} that the model has learned."
            )
        plan.max_positions = max_positions
    extra = files.json("generation_config.json") if files.find("generation_config.json") else {}
    tokens = Config({**config.values, **{k: v for k, v in extra.items() if v is not None}})
    if dtype == "int8" and not plan.settings.get("encoder_layers"):
        # GPT-2 and Llama have a few huge activations, beside which 8 bits lose all the others.
        dtype = "int8_weights"
    model = Pretrained(files, plan, tokens, mesh, weight_dtype=dtype, fused_qkv=True, name=name)

    ids, source = (placeholder([Dimension(n, 1)], "int32") for n in ("length", "source_length"))
    variables = mesh.compile(model).graph(ids, source if model.has_source else None).variables
    if taken := [each for each in variables if each in mesh.variables]:
        raise Error(
            f'the mesh already has the variable "{taken[0]}". Pass name= to load beside it.'
        )
    prefix = "" if name is None else f"{name}/"
    sources = {prefix + variable: each for variable, each in plan.sources.items()}
    read_variables(mesh, variables, sources, tensors)
    return model
