"""Writes tfbert's training step as StableHLO, traced as it is for a GPU. It runs no step, and needs no GPU.

python -m benchmarks.gpu.write_steps build/gpu-steps
"""

import argparse
import dataclasses
import os
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager
from pathlib import Path
from unittest import mock

import numpy as np
import tensorflow as tf

from benchmarks.flops import useful_flops
from benchmarks.gpu.portable import make_portable
from benchmarks.gpu.step import Arrays, Program, Step, draw_batch, momentum_of
from tfbert.config import OptimizerSettings, PretrainSettings
from tfbert.modeling import BertConfig
from tfbert.modeling.architecture import EncoderConfig
from tfbert.modeling.families import family_of
from tfbert.modeling.families.modernbert import ModernBertConfig
from tfbert.modeling.layers import keras_policy
from tfbert.modeling.weights import named_weights
from tfbert.run.optimizer import make_optimizer
from tfbert.tasks.pretraining.model import PretrainingModel
from tfbert.training import Trainer

_TINY = {
    "vocab_size": 500,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 96,
}
MODELS = {
    "bert-base": BertConfig.preset("base", BertConfig.vocab_size),
    "modernbert-base": ModernBertConfig(),
    "bert-tiny": BertConfig(**_TINY),
    "modernbert-tiny": ModernBertConfig(**_TINY, local_attention=8),
}
OPTIMIZER = OptimizerSettings(warmup_ratio=0, decay_power=0)  # LAMB at a constant rate.
_STEPS = 100_000


def as_if_on_a_gpu() -> AbstractContextManager[object]:
    return mock.patch.object(tf.config, "get_visible_devices", return_value=[tf.config.PhysicalDevice("GPU:0", "GPU")])


def make_trainer(config: EncoderConfig, length: int) -> Trainer:
    model = PretrainingModel(config, nsp=False, dtype=keras_policy("bfloat16"))
    with as_if_on_a_gpu():
        trainer = Trainer(model, max_grad_norm=OPTIMIZER.max_grad_norm, longest=length)
    trainer.compile(make_optimizer(OPTIMIZER, _STEPS, config.num_hidden_layers, family_of(config)))
    return trainer


def captured_state(trainer: Trainer, captured: list[tf.Tensor]) -> Iterator[tuple[str, tf.Variable]]:
    weights = named_weights(trainer.objective)
    momenta = {momentum_of(name): trainer.optimizer.slots(weight)["momentum"] for name, weight in weights.items()}
    names = {id(variable.value.handle): name for name, variable in (weights | momenta).items()}
    variables = {id(variable.value.handle): variable for variable in [*trainer.variables, *trainer.optimizer.variables]}
    for handle in captured:
        variable = variables[id(handle)]
        if (name := names.get(id(handle), variable.path)) not in weights and variable.numpy().any():
            raise SystemExit(f"{name} does not start at zero, as the replay takes it to.")
        yield name, variable.value


def trace(trainer: Trainer, batch: Arrays) -> Program:
    """All of `train_step` as one program, on one micro-batch."""
    data = {name: tf.constant(values[None]) for name, values in batch.items()}
    function = tf.function(trainer.train_step, jit_compile=True, autograph=False)
    with as_if_on_a_gpu():
        graph = function.get_concrete_function(data)
        text, aliases = make_portable(function.experimental_get_compiler_ir(data)(stage="stablehlo"))
    state = {
        name: (variable.shape.as_list(), variable.dtype.name)
        for name, variable in captured_state(trainer, graph.captured_inputs)
    }
    arguments = [*sorted(batch), *state]
    updated = [arguments[argument] for argument in sorted(aliases, key=aliases.__getitem__)]
    return Program(text, sorted(batch), state, sorted(graph.structured_outputs), updated)


def trace_without_dropout(trainer: Trainer, batch: Arrays) -> Program:
    sum_losses = trainer.objective.sum_losses
    with mock.patch.object(PretrainingModel, "sum_losses", lambda _, data, training: sum_losses(data, training=False)):
        return trace(trainer, batch)


def make_step(trainer: Trainer, length: int, tokens: int) -> Step:
    config = trainer.objective.encoder.config
    content = {"model_type": config.model_type, "pad_token_id": 0, **dataclasses.asdict(config)}
    content |= dict.fromkeys([*config.first_token_keys, *config.last_token_keys])  # The batch has no special tokens.
    rows, predictions = tokens // length, max(round(PretrainSettings.mask_prob * length), 1)
    batch = draw_batch(content, rows, length, predictions)
    settings = ("learning_rate", "beta_1", "epsilon", "weight_decay", "max_trust_ratio")
    return Step(
        config=content,
        rows=rows,
        length=length,
        predictions=predictions,
        flops_a_token=useful_flops(config, np.bincount([length]), predictions / length, masked_lm=True),
        weights={name: list(weight.shape) for name, weight in named_weights(trainer.objective).items()},
        lamb={name: float(getattr(trainer.optimizer, name)) for name in settings},
        max_grad_norm=trainer.max_grad_norm,
        timed=trace(trainer, batch),
        without_dropout=None if config.with_dropout(0.0) == config else trace_without_dropout(trainer, batch),
    )


def write_steps(model: str, folder: Path, lengths: list[int], tokens: int) -> None:
    trainer = make_trainer(MODELS[model], max(lengths))
    for length in lengths:
        make_step(trainer, length, tokens).save(path := folder / f"{model}-{length}.json.gz")
        print(f"{path}: {path.stat().st_size / 1e6:.1f} MB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=["bert-base", "modernbert-base"])
    parser.add_argument("--lengths", nargs="+", type=int, default=[128, 512])
    parser.add_argument("--tokens", type=int, default=16_384, help="In a step.  [default: %(default)s]")
    arguments = parser.parse_args()
    if arguments.tokens < max(arguments.lengths):
        parser.error("--tokens must hold a row of each length.")
    # Folded, the rotary angles of every token would stand in the text, several times for each layer.
    os.environ["TF_XLA_FLAGS"] = "--tf_xla_disable_constant_folding=true"
    arguments.folder.mkdir(parents=True, exist_ok=True)
    (*others, last), shared = arguments.models, (arguments.folder, arguments.lengths, arguments.tokens)
    # TensorFlow keeps a traced model's memory for as long as its process lives.
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as fresh_process:
        for model in others:
            fresh_process.submit(write_steps, model, *shared).result()
    write_steps(last, *shared)


if __name__ == "__main__":
    main()
