"""This rank's share of each planned batch, as a `tf.data.Dataset`."""

import contextlib
import itertools
from collections.abc import Callable, Iterator

import tensorflow as tf

from tfbert.config import BatchSettings
from tfbert.data.buckets import Buckets
from tfbert.data.examples import Examples, Features
from tfbert.data.groups import GroupedExamples, GroupedLayout
from tfbert.data.layout import Division, Layout, PackedLayout, PaddedLayout
from tfbert.data.plan import Cursor, Plan, PlannedBatch
from tfbert.distributed import Communicator, LocalCommunicator
from tfbert.errors import TfbertError, explain

_failures: list[TfbertError] = []  # That datasets have met while they loaded examples.


def make_dataset(
    examples: Examples,
    plan: Plan,
    communicator: Communicator | None = None,
    accumulate: int | str = 1,
    start: int = 0,
    stop: int | None = None,
    cursor: Cursor | None = None,
    micro_batch_tokens: int = BatchSettings.micro_batch_tokens,
) -> tf.data.Dataset:
    """One element for each update from `start` to `stop` (by default, one epoch's end).

    Every feature has the shape [micro-batches, rows, ...]. `example_id` is added, and is -1 in filler rows.
    `accumulate` is the number of micro-batches, or "auto" for the fewest of at most `micro_batch_tokens` each.
    """
    ranks = communicator or LocalCommunicator()
    layout = make_layout(examples, plan.buckets, ranks.size, accumulate, micro_batch_tokens)
    return laid_out(layout, plan, ranks.rank, start, plan.buckets.steps_per_epoch if stop is None else stop, cursor)


def held_out_dataset(examples: Examples, rows: int, max_length: int, ranks: Communicator) -> tf.data.Dataset:
    """Every example once, `rows` at a time on each rank."""
    buckets = Buckets.for_lengths(examples.histogram, BatchSettings(total_batch_size=rows * ranks.size), max_length)
    return make_dataset(examples, Plan(examples.lengths, buckets, seed=None), ranks)


def make_layout(
    examples: Examples, buckets: Buckets, ranks: int, accumulate: int | str, budget: int, shape_price: float = 0
) -> Layout:
    """The layout that suits the examples and their buckets. `Division` explains the other arguments."""
    if isinstance(accumulate, str) and accumulate != "auto":
        raise ValueError(f'accumulate must be a number or "auto", not {accumulate!r}.')
    division = Division(ranks, accumulate, budget, shape_price)
    if isinstance(examples, GroupedExamples):
        return GroupedLayout(examples, buckets, division)
    kind = PackedLayout if buckets.packed_shapes else PaddedLayout
    return kind(examples, buckets, division)


def laid_out(
    layout: Layout,
    plan: Plan,
    rank: int,
    start: int,
    stop: int,
    cursor: Cursor | None,
    decayed: Callable[[int], float] = lambda _: 0,
    note: Callable[[PlannedBatch], None] = lambda _: None,
) -> tf.data.Dataset:
    """A rank's shares of the updates from `start` to `stop`.

    `decayed` takes the number of updates that are done, and says how far through the decay the next one is.
    `note` is given each whole batch, ahead of its update.
    """

    def generate() -> Iterator[Features]:
        for done, batch in enumerate(itertools.islice(plan.batches(start, cursor), stop - start), start):
            note(batch)
            yield layout.share(batch, rank, decayed(done))

    # Sizes that differ between updates are left open, so that one traced step serves them all.
    blanks = layout.blanks()
    signature = {}
    for name, values in blanks[0].items():
        axes = zip(*(blank[name].shape for blank in blanks), strict=True)
        signature[name] = tf.TensorSpec([sizes[0] if len(set(sizes)) == 1 else None for sizes in axes], values.dtype)
    dataset = tf.data.Dataset.from_generator(lambda: _noting_failure(generate()), output_signature=signature)
    options = tf.data.Options()
    # The generator waits for the plan's own ops, so it must not hold the thread that they would run on.
    options.threading.private_threadpool_size = 1
    # There is nothing to tune, and closing an iterator can wait out the tuner's sleep, which grows to a minute.
    options.autotune.enabled = False
    return dataset.apply(tf.data.experimental.assert_cardinality(stop - start)).prefetch(2).with_options(options)


def _noting_failure(shares: Iterator[Features]) -> Iterator[Features]:
    try:
        yield from shares
    except (TfbertError, OSError) as error:
        _failures.append(explain(error))
        raise


@contextlib.contextmanager
def explaining_loads() -> Iterator[None]:
    """Raises a dataset's failure, such as a bucket's outage, as it was before TensorFlow wrapped it in its own."""
    try:
        yield
    except tf.errors.OpError as error:
        if not (_failures and str(_failures[-1]) in error.message):
            raise
        raise _failures.pop() from None
