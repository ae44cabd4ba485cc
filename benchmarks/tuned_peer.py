"""The peer of the study of convergence: transformers' BERT with AdamW, on tfbert's sequences and held-out masks."""

import json
import os
from typing import Any

import commands
import numpy as np
import rivals
from study import VOCABULARY_SIZE, Corpus, Results, Settings, as_flags, tune

TOKENS, MAX_LENGTH = 8_000_000, 64
FIRST_GUESS: Settings = {
    "learning_rate": 1e-3,
    "total_batch_size": 16,
    "short_length": 16,
    "short_share": 0.5,
    "mask_prob": 0.3,
    "warmup_ratio": 0.1,
    "decay_ratio": 0.9,
    "seed": 0,
}
GRIDS = {
    "learning_rate": [2.5e-4, 5e-4, 1e-3, 2e-3, 4e-3, 8e-3],
    "total_batch_size": [4, 8, 16, 32, 64, 128],
    "short_share": [0.0, 0.2, 0.5, 0.8],
    "short_length": [16, 32],
    "decay_ratio": [0.2, 0.5, 0.9],
    "mask_prob": [0.15, 0.3, 0.45, 0.6],
}


class TunedPeer:
    def __init__(self, corpus: Corpus, results: Results) -> None:
        self._corpus, self._results, self._folder = corpus, results, corpus.folder / "token-ids"

    def tuned(self) -> Settings:
        return tune(lambda settings: self.curve(settings)["held_out_loss"][-1], FIRST_GUESS, GRIDS)

    def curve(self, settings: Settings) -> dict[str, Any]:
        name = " ".join(["transformers", *as_flags(settings)])
        return self._results.of_run(name, lambda: json.loads(commands.run(self.command(settings))))

    def command(self, settings: Settings) -> list[object]:
        if not (self._folder / "held-out.npz").exists():
            self._write_token_ids()
        environment = [f"{name}={value}" for name, value in rivals.PEERS["transformers"].environment().items()]
        script = os.path.join(os.path.dirname(__file__), "peers", "pretrain_with_transformers.py")
        flags = as_flags({"tokens": TOKENS, "vocab_size": VOCABULARY_SIZE, "max_length": MAX_LENGTH, **settings})
        return ["env", *environment, rivals.python_of("transformers"), script, self._folder, *flags]

    def _write_token_ids(self) -> None:
        from tfbert.config import PretrainSettings
        from tfbert.tasks.pretraining.task import Pretraining
        from tfbert.text import read_vocabulary

        task, vocabulary = Pretraining(PretrainSettings(nsp=False)), read_vocabulary(self._corpus.vocab, None)

        def load(path: os.PathLike[str], length: int) -> dict[str, np.ndarray]:
            examples = task.examples([os.fspath(path)], vocabulary, length, seed=None)
            return examples.load(np.arange(len(examples.store)), length, 0)

        self._folder.mkdir(exist_ok=True)
        for length in [*GRIDS["short_length"], MAX_LENGTH]:
            masked = load(self._corpus.train, length)
            ids, (rows, slots) = masked["input_ids"], np.nonzero(masked["masked_lm_weights"])
            ids[rows, masked["masked_lm_positions"][rows, slots]] = masked["masked_lm_ids"][rows, slots]
            np.save(self._folder / f"sequences-{length}.npy", ids)
        np.savez(self._folder / "held-out.npz", **load(self._corpus.held_out, MAX_LENGTH))
