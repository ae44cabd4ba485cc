"""The teacher of a run that distils. Its outputs are prepared once, and stored beside the student's rows."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from tfbert import files
from tfbert.config import TeacherSettings
from tfbert.console import log
from tfbert.data.shared_work import SharedWork
from tfbert.distributed.devices import has_bfloat16
from tfbert.errors import UserError
from tfbert.modeling.folder import find_model
from tfbert.serving import Served
from tfbert.serving.predictor import outputs_of_texts

Group = TypeVar("Group")
_GROUPS_AHEAD = 256  # A rank may hold so many while another is still at an earlier one.
_GROUPS_A_MESSAGE = 20


class Teacher:
    """The model of --teacher. One that `embeds` is also known by its sentence-transformers modules."""

    SETTINGS = ("teacher", "teacher_weight", "temperature")

    def __init__(self, settings: TeacherSettings, embeds: bool = False) -> None:
        assert settings.teacher
        self.folder = find_model(settings.teacher)
        self.weight = settings.teacher_weight
        self.temperature = settings.temperature
        self.precision = "float32"  # A run chooses it as it begins.
        self._modules_digest = self.folder.modules.digest if embeds else None

    def digest(self, cache: str | None) -> str:
        """A digest of its content, so that its folder may move between two starts of a run."""
        weights = self.folder.weight_files.digest(files.cache_folder(cache))
        return files.digest([weights, self.folder.content, self.folder.vocabulary().digest, self._modules_digest])

    def recipe(self, cache: str | None) -> list[str]:
        """Its part of the recipe of the store that holds its outputs."""
        return [self.digest(cache)] if self.precision == "float32" else [self.digest(cache), self.precision]

    def as_function(self, served: Served) -> Callable[[Sequence[Sequence[str]]], np.ndarray]:
        """Its model, from texts to outputs. A run that has moved to a device without bfloat16 does not emulate it."""
        return outputs_of_texts(served._replace(precision=self.precision) if has_bfloat16() else served)

    def identity(self, cache: str | None) -> dict[str, Any]:
        """Its part of the identity of the student's run."""
        return {"teacher": self.digest(cache), "--teacher-weight": self.weight, "--temperature": self.temperature}

    def outputs(
        self,
        groups: Iterable[Group],
        load: Callable[[], Callable[[Group], np.ndarray]],
        texts: Callable[[Group], Sequence[Any]],
        work: SharedWork,
    ) -> Iterator[tuple[Group, np.ndarray]]:
        """Each group of items with the teacher's outputs. Ranks share the work, and a kill loses only a group.

        `load` gives the teacher as a function, and `texts` gives all that it reads of a group.
        """
        load_once = functools.cache(load)

        def answer(group: Group) -> dict[str, np.ndarray]:
            outputs = load_once()(group)
            if not np.isfinite(outputs).all():
                raise UserError(f"The outputs of the teacher, {self.folder.name}, are not numbers. It is damaged.")
            return {"outputs": np.ascontiguousarray(outputs, np.float32)}

        log.info(f"The teacher, {self.folder.name}, reads the training data. Its answers are kept for later runs.")
        groups, asked = itertools.tee(groups)
        pieces = work.map(answer, asked, lambda group: files.digest(texts(group)), _GROUPS_AHEAD)
        done = 0
        for number, (group, piece) in enumerate(zip(groups, pieces, strict=True), 1):
            done += len(piece["outputs"])
            if number % _GROUPS_A_MESSAGE == 0:
                log.info(f"  {done:,} texts so far")
            yield group, piece["outputs"]
