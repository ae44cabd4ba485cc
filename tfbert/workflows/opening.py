"""The lines with which a run opens: what it will do, and on what."""

import tensorflow as tf

from tfbert.config import ComputeSettings
from tfbert.console import log
from tfbert.distributed import Communicator, devices
from tfbert.modeling.weights import count_parameters
from tfbert.training import Trainer
from tfbert.workflows.planning import Run


def introduce(run: Run, trainer: Trainer, done: int) -> None:
    """Every rank must call it."""
    batch, ranks, micro_batches = run.settings.batch, trainer.communicator, run.layout.micro_batches
    table, _, summary = run.layout.describe().rpartition("\n")
    if table:
        log.debug(table)
    log.info(summary)
    log.info(
        f"{count_parameters(trainer.objective):,} parameters, {'cased' if run.start.vocabulary.cased else 'uncased'}, "
        f"{run.settings.compute.precision}, {'XLA' if trainer.xla else 'no XLA'}, {trainer.optimizer.name}. "
        f"{run.steps:,} steps ({run.steps / run.data.buckets.steps_per_epoch:.2f} epochs) of "
        f"{batch.total_batch_size:,} {run.data.task.example_name}: "
        f"{ranks.size} {ranks.name} worker(s) x {micro_batches} micro-batch(es)."
    )
    _name_devices(run.settings.compute, ranks)
    if batch.accumulate != "auto" and ranks.size * micro_batches > batch.total_batch_size:
        log.warning("There are more micro-batches than sequences, so some only pad. Lower --accumulate.")
    if done:
        log.info(f"Resuming after step {done:,}.")


def _name_devices(compute: ComputeSettings, ranks: Communicator) -> None:
    found = ranks.gather(devices.own_device())
    on_gpus = any(device.gpu for device in found)
    rounds = on_gpus and compute.precision == "float32" and tf.config.experimental.tensor_float_32_execution_enabled()
    log.info(devices.describe(found, ranks.transport) + " Products use TF32 where the GPU has it." * rounds)
    for warning in devices.warnings(found, ranks.transport):
        log.warning(warning)
    if not on_gpus and compute.precision != "float32" and not compute.was_given("precision"):
        log.warning(f"{compute.precision} is for GPUs. On a CPU, a new run may be faster with --precision float32.")
