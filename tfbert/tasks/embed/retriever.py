"""An embedding model outside of training: from texts to vectors, and from a collection to what its queries find."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tfbert import files
from tfbert.errors import UserError
from tfbert.modeling import ModelFolder
from tfbert.retrieval.collection import Collection
from tfbert.retrieval.exact import DOCUMENTS_AT_ONCE, Search
from tfbert.serving import Served
from tfbert.serving.embedding import Embedding
from tfbert.serving.predictor import outputs_of_texts
from tfbert.streams import in_groups


class Retriever:
    """Embeds with a served model's tokenizer, length and prompts. `as_function` makes the graph of each role."""

    def __init__(self, folder: ModelFolder, served: Served, as_function: Callable[[Served], Any] = outputs_of_texts):
        assert served.modules
        self.folder = folder
        self.served = served
        self.modules = served.modules
        self.dimensions = self.modules.size(folder.config.hidden_size)
        self._embed = functools.cache(
            lambda role: as_function(served._replace(pipeline=Embedding(self.modules.as_role(role))))
        )

    def __call__(self, texts: Sequence[str], role: str) -> np.ndarray:
        """The vectors of texts that are a "query" or a "document" each."""
        if not texts:
            return np.zeros((0, self.dimensions), np.float32)
        vectors = self._embed(role)([[text] for text in texts])
        if not np.isfinite(vectors).all():
            raise UserError(f"The vectors of {self.folder.name} are not numbers. It is damaged.")
        return vectors

    def digest(self) -> str:
        """Equal for two models that give the same vectors, wherever they lie."""
        weights = self.folder.weight_files.digest(files.cache_folder())
        return files.digest([weights, self.served.vocabulary.digest, self.modules.digest, self.served.max_length])

    def rankings(self, collection: Collection, depth: int) -> list[list[int]]:
        search = Search(self(collection.queries, "query"), collection, scale=0, depth=depth)
        for group in in_groups(enumerate(collection.documents()), DOCUMENTS_AT_ONCE):
            numbers, texts = zip(*group, strict=True)
            search.add(np.array(numbers), self(texts, "document"))
        return search.result().rankings()
