"""A decoder-only Transformer that serves training and decoding alike."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import gin

import namedmesh.layers as nn
from namedmesh.core.dimensions import Dimension, DimsLike, dims, is_integer
from namedmesh.core.dtypes import accumulator, as_dtype
from namedmesh.core.errors import Error
from namedmesh.core.graph import require_tensor
from namedmesh.core.scopes import scope
from namedmesh.core.tensor import Tensor
from namedmesh.ops import creation, elementwise, initializers
from namedmesh.ops.control_flow import while_loop
from namedmesh.ops.gather import gather
from namedmesh.ops.random import dropout
from namedmesh.ops.variables import VariableDType, get_variable

T = TypeVar("T")
Caches = Sequence[nn.KVCache | None]

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": elementwise.relu,
    "squared_relu": lambda x: elementwise.square(elementwise.relu(x)),
    "gelu": elementwise.gelu,
    "silu": elementwise.silu,
}
_NORMS = {"rms": nn.rms_norm, "layer": nn.layer_norm}


def _choice(setting: str, value: str, options: Mapping[str, T]) -> T:
    if value not in options:
        raise Error(f"{setting} must be one of {list(options)}, not {value!r}.")
    return options[value]


@gin.configurable
class Transformer:
    """Pre-norm layers of causal attention and an MLP, with no biases in the projections.

    Dimensions: `length`, `embed`, `heads`, `kv`, `ff` and `vocab`; those before `length` in the
    ids are batch dimensions. `max_length` bounds learned positions only. `dtype` is that of the
    activations: variables are stored in float32 or wider.
    """

    def __init__(
        self,
        vocab: int = 256,
        embed: int = 128,
        heads: int = 4,
        kv: int | None = None,
        ff: int = 512,
        layers: int = 2,
        positions: str = "rotary",
        max_length: int = 1024,
        norm: str = "rms",
        activation: str = "relu",
        dropout_rate: float = 0.0,
        dtype: str = "float32",
    ) -> None:
        self.vocab, self.embed, self.heads, self.ff = dims(
            vocab=vocab, embed=embed, heads=heads, ff=ff
        )
        if kv is None and embed % heads:
            raise Error(
                f"embed ({embed}) is not a multiple of heads ({heads}), so kv must be given."
            )
        if not is_integer(layers) or layers < 0:
            raise Error(f"layers must be an integer from 0 up, not {layers!r}.")
        self.kv, self.max_length = dims(kv=embed // heads if kv is None else kv, length=max_length)
        self.layers = layers
        self.dropout_rate = dropout_rate
        self.dtype = as_dtype(dtype)
        self._rotary = _choice("positions", positions, {"rotary": True, "learned": False})
        self._norm = _choice("norm", norm, _NORMS)
        self._activation = _choice("activation", activation, _ACTIVATIONS)

    def __call__(self, ids: Tensor, training: bool = False) -> Tensor:
        """For each position of `ids`, the logits of the next token."""
        length = require_tensor(ids, "ids").shape["length"]
        self._require_room(length)
        positions = creation.range(length)
        rate = self.dropout_rate if training else 0.0
        return self._forward(ids, positions, [None] * self.layers, rate)[0]

    def initial_state(self, batch: DimsLike, length: Dimension) -> Caches:
        """Empty key and value caches with room for `length` positions."""
        self._require_room(length)
        return [nn.KVCache.empty(batch, self.heads, length, self.kv, self.dtype)] * self.layers

    def step_fn(self, position: Tensor, tokens: Tensor, state: Caches) -> tuple[Tensor, Caches]:
        """The logits after `tokens`, which stand at `position`, and the updated caches."""
        return self._forward(tokens, position, state, 0.0)

    def sample(
        self, prompt: Tensor, count: int, eos_id: int | None = None, **settings: Any
    ) -> nn.Decoded:
        """Up to `count` tokens to follow `prompt` [batch..., length]. See `layers.sample`."""
        length = require_tensor(prompt, "the prompt").shape["length"]
        known = length.size - 1

        def read(position: Tensor, state: Caches) -> tuple[Tensor, Caches]:
            return position + 1, self.step_fn(position, gather(prompt, position, length), state)[1]

        state = self.initial_state(prompt.shape - length, length.resized(known + count))
        if known:
            _, state = while_loop(lambda position, _: position < known, read, [0, state], known)
        return nn.sample(
            lambda step, tokens, state: self.step_fn(step + known, tokens, state),
            prompt[{length: known}],
            state,
            length_dim=length.resized(count),
            eos_id=eos_id,
            **settings,
        )

    def _require_room(self, length: Dimension) -> None:
        if not self._rotary and length.size > self.max_length.size:
            raise Error(
                f"{length.size} positions are needed, but max_length is {self.max_length.size}."
            )

    def _forward(
        self, ids: Tensor, positions: Tensor, caches: Caches, rate: float
    ) -> tuple[Tensor, Caches]:
        dtype = VariableDType(accumulator(self.dtype), self.dtype)
        x = nn.embedding(ids, self.vocab, self.embed, "tokens", variable_dtype=dtype)
        if not self._rotary:
            shape = [self.max_length, self.embed]
            table = get_variable("positions/embedding", shape, initializers.normal(), dtype)
            x += gather(table, positions, self.max_length)
        updated = []
        for number, cache in enumerate(caches):
            with scope(f"layer_{number}"):
                h = self._norm(x, self.embed, name="attention_norm")
                h, cache = nn.self_attention(
                    h, self.heads, self.kv, positions, cache, "attention", use_rotary=self._rotary
                )
                updated.append(cache)
                x += dropout(h, rate)
                h = self._norm(x, self.embed, name="mlp_norm")
                h = self._activation(nn.dense(h, self.ff, use_bias=False, name="mlp/in"))
                x += dropout(nn.dense(h, self.embed, use_bias=False, name="mlp/out"), rate)
        x = self._norm(x, self.embed, name="final_norm")
        return nn.dense(x, self.vocab, use_bias=False, name="logits"), updated
