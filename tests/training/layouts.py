"""Trains the toy model for ten updates in one layout. As a program, it does so on every Horovod rank."""

import dataclasses
import pickle
import sys
from pathlib import Path

import keras
import tensorflow as tf

from tests.support import CONFIG, Toy, dataset_of, without_graphs
from tfbert.config import BatchSettings, EmbedSettings, RerankSettings, TrainSettings
from tfbert.data import Buckets, Plan, make_dataset
from tfbert.distributed import LocalCommunicator, buckets, connect
from tfbert.modeling.starting_point import StartingPoint
from tfbert.optimizers import LAMB, Muon, WarmupDecay
from tfbert.tasks import Embed, Rerank
from tfbert.tasks.pretraining.model import PretrainingModel
from tfbert.training import Trainer, update


def make_trainer(ranks=None, xla=False, dtype="float32", optimizer=None, model_seed=0, layers=1, **arguments):
    config = dataclasses.replace(CONFIG, num_hidden_layers=layers)
    trainer = Trainer(PretrainingModel(config, seed=model_seed, dtype=dtype), ranks, xla=xla, **arguments)
    trainer.compile(
        optimizer or LAMB(WarmupDecay(1e-2, 10, 2), weight_decay=0.01, exclude_from_weight_decay=["bias", "Norm"])
    )
    return trainer


def fit(trainer, dataset, *callbacks):
    seen = []
    note = keras.callbacks.LambdaCallback(on_train_batch_end=lambda _, logs: seen.append(logs))
    trainer.fit(dataset, verbose=0, callbacks=[note, *callbacks])
    return seen


def muon():
    return Muon(WarmupDecay(1e-2, 10, 2), exclude_from_muon=["embeddings", "cls"], fallback="lamb")


def train_in_layout(toy, total, accumulate, ranks=None, xla=False, optimizer=None, dtype="float32"):
    """Masking and dropout are on. The ten updates cross an epoch's end, with its joined and short batches."""
    ranks = ranks or LocalCommunicator()
    # Ranks start unlike: the trainer must see to that.
    trainer = make_trainer(ranks, xla, dtype, optimizer, model_seed=ranks.rank)
    examples = toy.examples()
    dataset = dataset_of(examples, ranks, 10, total_batch_size=total, accumulate=accumulate, num_buckets=2)
    momenta = []

    def note_momenta(step, logs):
        """After the first update they are the gradient times a constant and the clip, which `grad_norm` decides."""
        if step == 0:
            slots = map(trainer.optimizer.slots, trainer.objective.trainable_weights)
            momenta.extend(slot["momentum"].numpy() for slot in slots)

    logs = fit(trainer, dataset, keras.callbacks.LambdaCallback(on_train_batch_end=note_momenta))
    return {
        "gradients": momenta,
        "logs": logs,
        "owners": trainer.update.shared_muon and trainer.update.shared_muon.owners,
        "weights": {weight.name: weight.numpy() for weight in trainer.objective.weights},
        "scores": trainer.evaluate(
            dataset_of(examples, ranks, seed=None, total_batch_size=total, accumulate=accumulate)
        ),
    }


def embedding_step(pairs, folder, accumulate, ranks=None, xla=False, total=64, dropout=0.1, dtype="float32", **own):
    """The first batch's pairs by their numbers, its loss, and its gradient by the weights' names."""
    return _first_step(Embed(EmbedSettings(**own)), pairs, folder, accumulate, ranks, xla, total, dropout, dtype)


def reranking_step(folder, accumulate, ranks=None, xla=False, dropout=0.1, loss="listwise"):
    """The same for all of a folder's lists.jsonl."""
    task = Rerank(RerankSettings(loss=loss))
    return _first_step(task, folder / "lists.jsonl", folder, accumulate, ranks, xla, 64, dropout, "float32")


def _first_step(task, pairs, folder, accumulate, ranks, xla, total, dropout, dtype):
    ranks, settings = ranks or LocalCommunicator(), TrainSettings.of(init_from=folder, max_length=32, output="none")
    start = StartingPoint.resolve(settings.model, settings.data)
    task = task.for_model(start.folder)
    examples = task.examples(pairs, start.vocabulary, 32)
    start.initialize(model := task.model(start.config.with_dropout(dropout), dtype=dtype), ())
    trainer = Trainer(model, ranks, xla=xla)
    if trainer.loss_scale:
        trainer.loss_scale.scale.assign(64.0)
    buckets = Buckets.for_lengths(examples.histogram, BatchSettings(total_batch_size=total, batching="pack"), 32)
    plan = Plan(examples.lengths, buckets, seed=0)
    dataset = make_dataset(examples, plan, ranks, accumulate)
    step = tf.function(trainer.compute_gradients, input_signature=[dataset.element_spec], autograph=False)
    gradients, logs = step(next(iter(dataset)))
    named = {weight.name: gradient.numpy() for weight, gradient in zip(model.trainable_weights, gradients, strict=True)}
    return next(plan.batches()).ids, float(logs["loss"]), named


def overflow_on_the_last_rank(toy, ranks):
    trainer = make_trainer(ranks, dtype="mixed_float16")
    trainer.loss_scale.scale.assign(1024.0)
    batches = list(dataset_of(toy.examples(), ranks, 2, total_batch_size=4, num_buckets=1))
    if ranks.rank == ranks.size - 1:
        batches[0]["masked_lm_weights"] *= 1e6
    with without_graphs():
        logs = [{name: float(value) for name, value in trainer.train_step(batch).items()} for batch in batches]
    return {"logs": logs, "weights": trainer.objective.get_weights()}


if __name__ == "__main__":
    communicator = connect()
    buckets._SMALLEST = 0  # The toy would fit in one.
    toy, output = Toy.at(sys.argv[1]), Path(sys.argv[2])
    results = {"lamb": train_in_layout(toy, 11, 3, communicator)}  # Neither the ranks nor the micro-batches divide 11.
    update._ON_CPUS = 0  # The toy's matrices are too small to be worth an allreduce.
    results["muon"] = train_in_layout(toy, 12, 3, communicator, xla=True, optimizer=muon())
    with without_graphs():
        results["bfloat16"] = train_in_layout(toy, 11, 3, communicator, dtype="mixed_bfloat16")
    results["overflow"] = overflow_on_the_last_rank(toy, communicator)
    (output / f"{communicator.rank}.pickle").write_bytes(pickle.dumps(results))
