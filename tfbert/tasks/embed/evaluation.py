"""Scores an embedding model. Each rank embeds its share of the texts."""

import dataclasses
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from tfbert.data.dataset import held_out_dataset
from tfbert.data.examples import Features, StoredExamples
from tfbert.errors import Diverged
from tfbert.losses.cosent import cosent
from tfbert.retrieval.exact import Found, Search
from tfbert.scoring.classes import score_values
from tfbert.scoring.comparison import Outcomes
from tfbert.scoring.intervals import of_correlation
from tfbert.scoring.ranking import chance_ndcg, score_each
from tfbert.serving.chunks import CHUNK_POSITIONS
from tfbert.tasks.embed.examples import ScoredPairs, Searched
from tfbert.tasks.evaluation import Evaluation, search_evaluation
from tfbert.training import Trainer


@dataclasses.dataclass(frozen=True)
class Embedder:
    """Embeds the texts of a store."""

    trainer: Trainer
    rows: int  # The most texts at once on each rank.

    def stream(self, examples: StoredExamples, take: Callable[[np.ndarray, np.ndarray], None]) -> None:
        """Gives `take` the ids and the vectors of this rank's share, a few at a time.

        Their products are the model's similarities: unless it compares by dot products, they have length 1.
        """
        by_dot = self.trainer.objective.sentence_modules().compares_by_dot
        ranks = self.trainer.communicator
        is_sound = True

        def collect(batch: Features, vectors: np.ndarray) -> None:
            nonlocal is_sound
            real = batch["example_id"] >= 0
            is_sound &= bool(np.isfinite(vectors[real]).all())
            own = vectors[real] if by_dot else tf.math.l2_normalize(vectors[real], 1, epsilon=1e-24).numpy()
            take(batch["example_id"][real], own)

        longest = len(examples.histogram) - 1
        rows = min(self.rows, max(CHUNK_POSITIONS // longest, 1))
        self.trainer.evaluate(held_out_dataset(examples, rows, longest, ranks), collect=collect)
        if not all(ranks.gather(is_sound)):
            raise Diverged(
                "The model's vectors are not numbers. It has diverged, as from too high a --learning-rate, or needs "
                "--precision float32.",
                on_all_ranks=True,
            )

    def all(self, examples: StoredExamples) -> np.ndarray:
        """The vectors of all texts, in order, on every rank."""
        mine: list[tuple[np.ndarray, np.ndarray]] = []
        self.stream(examples, lambda ids, vectors: mine.append((ids, vectors)))
        result = np.empty((len(examples.store), self.trainer.objective.dimensions), np.float32)
        for share in self.trainer.communicator.gather(mine):
            for ids, vectors in share:
                result[ids] = vectors
        return result


def score_search(embedder: Embedder, examples: Searched, scale: float) -> Evaluation:
    """The scores of a search. Its loss is the cross-entropy of a query's relevant documents among all."""
    search = Search(embedder.all(examples.queries), examples.collection, scale)
    embedder.stream(examples, search.add)
    found = Found.merged(embedder.trainer.communicator.gather(search.result()))
    relevant_mass = found.relevant_mass[examples.scored]
    all_mass = found.all_mass[examples.scored]
    loss = np.log(all_mass / np.where(relevant_mass > 0, relevant_mass, np.nan))
    ranked = score_each(found.rankings(), examples.collection.relevant)
    by_bm25 = embedder.trainer.communicator.on_rank_zero(examples.bm25_scores, patient=True)
    each, bm25 = ({name: values[examples.scored] for name, values in own.items()} for own in (ranked, by_bm25))
    queries = np.array(examples.collection.queries, object)[examples.scored].tolist()
    evaluation = search_evaluation(queries, each, {"bm25": bm25}, loss=loss)
    return evaluation._replace(guessing={"ndcg_at_10": 100 * chance_ndcg(len(examples.store))})


def score_pairs(embedder: Embedder, examples: ScoredPairs, scale: float) -> Evaluation:
    """The correlations of similarities and scores. The loss is CoSENT's, with all pairs as one batch."""
    vectors = embedder.all(examples).reshape(len(examples.scores), 2, -1)[examples.scored]
    gold = np.array(examples.scores)[examples.scored]
    whole = {"score": tf.constant(gold, tf.float32), "has_text": tf.ones(vectors.shape[:2], tf.int32)}
    loss = float(cosent(tf.math.l2_normalize(vectors, -1), whole, scale, slice(None)))
    similarities = vectors.prod(1).sum(1).tolist()
    scores = score_values(similarities, gold.tolist())
    numbers = 1 + np.arange(len(examples.scores))[examples.scored]
    rows = [{"pair": number, "label": score} for number, score in zip(numbers.tolist(), gold.tolist(), strict=True)]
    return Evaluation(
        scores | {"loss": loss},
        intervals={"spearman": of_correlation(scores["spearman"], len(gold))},
        outcomes=Outcomes.of_values(rows, similarities),
    )
