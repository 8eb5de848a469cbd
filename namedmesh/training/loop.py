"""Trains a byte-level language model."""

from __future__ import annotations

import inspect
import math
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import gin
import numpy as np
import tensorflow as tf
from tqdm import tqdm

from namedmesh.core.dimensions import Shape, dims, require_counts
from namedmesh.core.errors import Error
from namedmesh.core.tensor import Tensor, placeholder, tensor
from namedmesh.layers import softmax_cross_entropy_with_logits
from namedmesh.lowering.layout import parse_mesh_shape
from namedmesh.models import Transformer
from namedmesh.ops.reductions import reduce_mean
from namedmesh.optimizers import AdamW, Optimizer, warmup_linear
from namedmesh.placement import HierarchicalTiling, Placement, Topology, cost
from namedmesh.placement.tilings import Tiling
from namedmesh.runtime import checkpoints
from namedmesh.runtime.mesh import Mesh
from namedmesh.training.data import VOCAB_SIZE, ByteCorpus


@gin.configurable(denylist=["steps"])
def adamw(
    steps: int,
    learning_rate: float = 3e-3,
    warmup_fraction: float = 0.1,
    beta1: float = 0.9,
    beta2: float = 0.99,
    weight_decay: float = 0.1,
    clip_norm: float | None = 1.0,
) -> Optimizer:
    """AdamW whose rate rises, then falls evenly to zero. Only kernels decay."""
    if not learning_rate > 0:
        raise Error(f"adamw.learning_rate must be above 0, not {learning_rate!r}.")
    schedule = warmup_linear(learning_rate, round(steps * warmup_fraction), steps)
    return AdamW(
        schedule, beta1, beta2, weight_decay=weight_decay, decayed="*kernel", clip_norm=clip_norm
    )


@gin.configurable(denylist=["model_dir"])
def train(
    model_dir: str,
    mesh_shape: str = "",
    layout: str = "",
    steps: int = 1000,
    batch_size: int = 16,
    length: int = 128,
    seed: int = 0,
    held_out_examples: int = 1024,
    prompt: str = "\n",
    sample_length: int | None = None,
    sample_temperature: float = 0.7,
    placement: Tiling | HierarchicalTiling | Placement | None = None,
    topology: str | Topology | None = None,
    memory_limit: float | str | None = None,
) -> float:
    """Trains, saves `config.gin` and `checkpoint` in `model_dir`, and returns the held-out loss.

    A `placement` gives the mesh shape and the order of the devices. Without one, a `topology` has
    them ordered for the step's traffic.
    """
    require_counts(**{"train.steps": steps, "train.held_out_examples": held_out_examples})
    if not (isinstance(prompt, str) and prompt):
        raise Error(f"train.prompt must be some text, not {prompt!r}.")
    checkpoint = os.path.join(model_dir, "checkpoint")
    if checkpoints.exists(checkpoint):
        raise Error(f"{model_dir} already holds a trained model. Choose another --model_dir.")
    examples = Shape(dims(batch=batch_size, length=length))
    model = Transformer()
    train_step, losses = _objective(model, adamw(steps))
    arguments = [placeholder(examples, "int32")] * 2
    if model.vocab.size < VOCAB_SIZE:
        raise Error(f"Transformer.vocab is {model.vocab.size}, but bytes need {VOCAB_SIZE}.")
    corpus = ByteCorpus()
    corpus.require_length(length)

    options: dict[str, Any] = {"seed": seed, "topology": topology, "memory_limit": memory_limit}
    if placement is None and topology is not None:
        report = Mesh(mesh_shape, layout, **options).compile(train_step).report(*arguments)
        placement, layout = cost(report, topology).placement, str(report.layout)
    mesh = _placed_mesh(mesh_shape, layout, placement, options)

    def continuation(ids: Tensor) -> Tensor:
        # By default the sample ends where the training examples do.
        count = max(length - ids.shape.size, 1) if sample_length is None else sample_length
        return model.sample(ids, count, temperature=sample_temperature).ids

    step, sample = mesh.compile(train_step), mesh.compile(continuation)
    prompt_ids = tensor(list(prompt.encode()), "length")
    # Tracing finds bad settings now, and not after the training.
    sample.graph(prompt_ids)
    print(step.report(*arguments), end="\n\n", flush=True)
    _write_config(model_dir)

    try:
        _run_steps(step, corpus.training_batches(batch_size, length, seed), steps, examples.size)
    except KeyboardInterrupt:
        if mesh.call_counts:
            mesh.save(checkpoint)
            print(f"Saved the unfinished model in {checkpoint}")
        raise
    mesh.save(checkpoint)
    print(f"Saved the model in {checkpoint}")
    loss = _mean_loss(
        mesh.compile(losses), corpus.held_out_windows(length, held_out_examples), batch_size
    )
    print(f"Held-out loss: {loss:.3f} nats a byte", flush=True)
    print(f"\nSample:\n{_printable(prompt, sample(prompt_ids).numpy())}")
    return loss


def configured_step() -> tuple[Callable[..., Tensor], list[Tensor], dict[str, Any]]:
    """The step that `train` would run, placeholders for its arguments, and `train`'s settings."""
    parameters = inspect.signature(train).parameters
    settings = {name: each.default for name, each in parameters.items()} | gin.get_bindings(train)
    if settings["placement"] is not None:
        settings["mesh_shape"] = settings["placement"].mesh_shape
    examples = placeholder(dims(batch=settings["batch_size"], length=settings["length"]), "int32")
    return _objective(Transformer(), adamw(settings["steps"]))[0], [examples] * 2, settings


def _objective(
    model: Transformer, optimizer: Optimizer
) -> tuple[Callable[..., Tensor], Callable[..., Tensor]]:
    """The training step, and the loss of each example."""

    def losses(ids: Tensor, targets: Tensor, training: bool = False) -> Tensor:
        logits = model(ids, training=training)
        return reduce_mean(softmax_cross_entropy_with_logits(logits, targets, "vocab"), "length")

    def train_step(ids: Tensor, targets: Tensor) -> Tensor:
        loss = reduce_mean(losses(ids, targets, training=True))
        optimizer.minimize(loss)
        return loss

    return train_step, losses


def _placed_mesh(mesh_shape: str, layout: str, placement: Any, options: dict[str, Any]) -> Mesh:
    if placement is None:
        return Mesh(mesh_shape, layout, **options)
    if not hasattr(placement, "logical_to_physical"):
        raise Error("train.placement must be @tile_2d(), @HierarchicalTiling() or @place().")
    if mesh_shape and parse_mesh_shape(mesh_shape) != placement.mesh_shape:
        raise Error(
            f"train.placement is of {placement.mesh_shape}, but train.mesh_shape is "
            f'{mesh_shape!r}. Set train.mesh_shape = "".'
        )
    order = placement.logical_to_physical
    return Mesh(placement.mesh_shape, layout, logical_to_physical=order, **options)


def _write_config(model_dir: str) -> None:
    try:
        tf.io.gfile.makedirs(model_dir)
        with tf.io.gfile.GFile(os.path.join(model_dir, "config.gin"), "w") as file:
            file.write(gin.operative_config_str())
    except tf.errors.OpError as cause:
        raise Error(f"cannot write to {model_dir}: {cause.message}") from None


def _ids_and_targets(windows: np.ndarray) -> tuple[Tensor, Tensor]:
    return tensor(windows[:, :-1], "batch length"), tensor(windows[:, 1:], "batch length")


def _run_steps(
    step: Callable[..., Tensor], batches: Iterator[np.ndarray], steps: int, tokens: int
) -> None:
    def run(number: int) -> float:
        loss = float(step(*_ids_and_targets(next(batches))))
        if not math.isfinite(loss):
            raise Error(f"the loss is {loss} at step {number}. Try a lower adamw.learning_rate.")
        return loss

    # The first step compiles, which would spoil the estimate of the time left.
    print("Compiling the step...", flush=True)
    smooth = run(1)
    shown = "{percentage:3.0f}%|{bar}| step {n}/{total}{postfix}, {remaining} left"
    interval = 0.2 if sys.stderr.isatty() else 10
    with tqdm(
        total=steps, initial=1, bar_format=shown, mininterval=interval, postfix=f"loss {smooth:.3f}"
    ) as bar:
        for number in range(2, steps + 1):
            smooth += (run(number) - smooth) / min(number, 20)
            speed = (number - 1) * tokens / bar.format_dict["elapsed"]
            bar.set_postfix_str(f"loss {smooth:.3f}, {speed:,.0f} tokens/s", refresh=False)
            bar.update()


def _mean_loss(losses: Callable[..., Tensor], windows: np.ndarray, batch_size: int) -> float:
    """The last batch is filled up with repeats, which do not count."""
    rows = np.arange(len(windows) + -len(windows) % batch_size).reshape(-1, batch_size) % len(
        windows
    )
    each = [losses(*_ids_and_targets(windows[batch])).numpy() for batch in rows]
    return float(np.concatenate(each)[: len(windows)].mean())


def _printable(prompt: str, ids: np.ndarray) -> str:
    """Sampled bytes may be anything, and must not reach the terminal as control codes."""
    text = prompt + bytes(id if id < VOCAB_SIZE else 0xFF for id in ids.tolist()).decode(
        errors="replace"
    )
    return "".join(c if c.isprintable() or c in "\n\t" else "\ufffd" for c in text)
