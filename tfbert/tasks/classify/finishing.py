"""What a classifier learns after its last step: from unlabelled texts, how sure to be, and when to abstain."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tfbert.console import log
from tfbert.modeling.novelty import Novelty
from tfbert.tasks.classify.linear import LinearHead, with_unlabelled
from tfbert.tasks.classify.model import ClassifyModel
from tfbert.tasks.classify.vectors import VectorReader, Vectors
from tfbert.tasks.evaluation import Evaluation, Result
from tfbert.tasks.rows import RowExamples
from tfbert.training import Trainer
from tfbert.training.checkpoints import BestScore

if TYPE_CHECKING:
    from tfbert.tasks.classify.task import Classify

_MOST_ROWS = 20_000
_MOST_LOGITS = 10**7


def most_rows(classes: int) -> int:
    """So many training rows are read again, and as many unlabelled ones."""
    return min(_MOST_ROWS, _MOST_LOGITS // classes)


class _Finished(NamedTuple):
    head: LinearHead
    found: Evaluation | None
    novelty: Novelty | None = None


def finish(
    task: "Classify", trainer: Trainer, train: RowExamples, held_out: RowExamples | None, found: Evaluation | None
) -> Evaluation | None:
    """Changes the model's head, and returns its scores. Every rank must call it."""
    model: ClassifyModel = trainer.objective
    ranks = trainer.communicator
    if not (task.unlabelled or task.tuning.max_error):
        finished = _calibrated(_Finished(model.linear_head, found))
    else:
        trainer.synchronize()
        read = VectorReader(model, ranks)
        labelled = read(train.sample(most_rows(len(task.head.labels))))
        unlabelled = read(task.unlabelled) if task.unlabelled else None
        judge = _Judge(task, held_out, read(held_out)) if held_out else None
        start = _Finished(model.linear_head, found)
        finished = ranks.on_rank_zero(lambda: _from_vectors(task, start, labelled, unlabelled, judge), patient=True)
    model.set_linear_head(finished.head)
    model.novelty = finished.novelty
    return finished.found


class _Judge(NamedTuple):
    """Scores heads on the vectors of the held-out rows."""

    task: "Classify"
    held_out: RowExamples
    vectors: Vectors

    def score(self, finished: _Finished) -> _Finished:
        """A head that is to abstain has been calibrated, and is only given its cut-off."""
        head, before, novelty = finished
        assert before
        answers = []
        for part, logits in head.logits_in_parts(self.vectors.values):
            distances = np.asarray(novelty.distances(self.vectors.values[part])) if novelty else None
            answers += self.task.kind.summarise(logits, {"label": self.vectors.labels[part]}, distances)
        results = [Result(item, answer, ()) for item, answer in zip(self.held_out.items, answers, strict=True)]
        tuning = self.task.tuning._replace(calibrates=False) if novelty else self.task.tuning
        found = self.task.kind.measure(results, tuning)
        return finished._replace(found=found._replace(scores=before.scores | found.scores, outcomes=None))

    def prefers(self, after: Evaluation, before: Evaluation) -> bool:
        metric = self.task.best_metric or self.task.choosing_score(self.held_out)
        best = BestScore()
        for number, found in enumerate((before, after)):
            best = best.after(number, metric, *found.for_choosing(metric))
        log.info(f"The unlabelled texts take {metric} from {before.scores[metric]:.3f} to {after.scores[metric]:.3f}.")
        return best.best_step == 1


def _from_vectors(
    task: "Classify", finished: _Finished, labelled: Vectors, unlabelled: Vectors | None, judge: _Judge | None
) -> _Finished:
    if unlabelled:
        taught = finished._replace(head=with_unlabelled(finished.head, *labelled, unlabelled.values))
        taught = judge.score(taught) if judge else taught
        if judge and taught.found and finished.found and not judge.prefers(taught.found, finished.found):
            log.info("They have not helped, so the model stays as it was.")
        else:
            log.info(f"The head has learnt from {len(unlabelled.values):,} unlabelled texts.")
            finished = taught
    finished = _calibrated(finished)
    if judge and task.tuning.max_error:
        novelty = Novelty.of(labelled.values, finished.head.predicted(labelled.values))
        finished = judge.score(finished._replace(novelty=novelty))
    return finished


def _calibrated(finished: _Finished) -> _Finished:
    """The temperature and the shifts go into the weights, so that every library gives the same probabilities."""
    head, found, _ = finished
    if not found:
        return finished
    return _Finished(head.adjusted(**found.tuned), found._replace(tuned={}))
