"""Writes a model folder: its config, tokenizer, weights and model card."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import keras
import yaml

from tfbert import files, urls
from tfbert.modeling import sentence_modules, weights
from tfbert.modeling.architecture import EncoderConfig
from tfbert.modeling.families import family_of
from tfbert.modeling.family import Family
from tfbert.modeling.folder import FORMAT_VERSION, WEIGHTS
from tfbert.storage import Bucket
from tfbert.storage.uploads import scratch_folder, send_folder
from tfbert.text import Vocabulary, tokenizer_files
from tfbert.version import __version__

_FOOTER = "Written by tfbert, which replaces this file unless you delete this line."
_PIPELINES = {  # By what follows "For" in the name of transformers' class.
    "PreTraining": "fill-mask",
    "MaskedLM": "fill-mask",
    "QuestionAnswering": "question-answering",
    "SequenceClassification": "text-classification",
    "TokenClassification": "token-classification",
}
_LABELS_SHOWN = 50


class Card(NamedTuple):
    """What a model's card says besides what its config does. All of it is shown as text, never as markup."""

    started_from: str | None = None
    data: Mapping[str, Sequence[str]] = {}  # For each use, such as "Training", what there is to say.
    settings: Mapping[str, Any] = {}
    scores: Mapping[str, Any] = {}
    note: str = ""
    verdict: str = ""  # What the scores mean.


def save_model(
    folder: str | Path,
    model: keras.layers.Layer,
    config: EncoderConfig,
    vocabulary: Vocabulary,
    card: Card | None = None,
    tuned: Mapping[str, Any] = {},
) -> None:
    """Writes a model folder. A model may have `head_config()`, whose result goes into config.json, as `tuned` does."""
    if urls.is_url(folder):
        bucket = Bucket(folder)
        with scratch_folder() as local:
            save_model(local, model, config, vocabulary, card, tuned)
            send_folder(local, bucket, "config.json")
        return
    describe_model(Path(folder), model, config, vocabulary, card or Card(), tuned)
    weights.save_weights(model, Path(folder) / WEIGHTS)


def describe_model(
    folder: Path, model: Any, config: EncoderConfig, vocabulary: Vocabulary, card: Card, tuned: Mapping = {}
) -> None:
    """Writes all of a model folder but its weights."""
    head = {**getattr(model, "head_config", dict)(), **tuned}
    framing = [*vocabulary.template.before, *vocabulary.template.after]
    content = {"model_type": config.model_type, **dataclasses.asdict(config)}
    content.setdefault("pad_token_id", vocabulary.pad_id)
    content |= dict.fromkeys(config.first_token_keys, framing[0])
    content |= dict.fromkeys(config.last_token_keys, framing[-1])
    content |= head
    files.write_json(folder / "config.json", content | {"tfbert_format_version": FORMAT_VERSION})
    save_tokenizer(folder, vocabulary, config, head.get("tfbert_max_length", config.max_length))
    if hasattr(model, "sentence_modules"):
        sentence_modules.write_modules(folder, model.sentence_modules(), config.hidden_size)
    if novelty := getattr(model, "novelty", None):
        novelty.write(folder)
    shape = {"num_hidden_layers": config.num_hidden_layers, "hidden_size": config.hidden_size}
    write_card(folder, card, family_of(config), content | shape, weights.count_parameters(model), vocabulary.cased)


def save_tokenizer(folder: Path, vocabulary: Vocabulary, config: EncoderConfig, max_length: int) -> None:
    """Writes the tokenizer's files, such that transformers gives token types exactly if the model reads them."""
    vocabulary.save(folder, max_length, with_json=config.needs_tokenizer_json)
    has_types = config.type_vocab_size > 1 and vocabulary.template.second_type > 0
    path = folder / "tokenizer_config.json"
    settings = files.read_json(path)
    if has_types != (settings["tokenizer_class"] == tokenizer_files.BERT):
        names = ["input_ids", "token_type_ids", "attention_mask"] if has_types else ["input_ids", "attention_mask"]
        files.write_json(path, settings | {"model_input_names": names})


def write_card(
    folder: Path, card: Card, family: Family, content: Mapping[str, Any], parameters: int, cased: bool
) -> None:
    """Writes README.md, as Hugging Face shows it, unless the user's own is there. `content` is config.json's."""
    path = folder / "README.md"
    if path.exists() and _FOOTER.encode() not in path.read_bytes():
        return
    architecture = next(iter(content.get("architectures", ())), family.architecture)
    front: dict[str, Any] = {"library_name": "transformers", "tags": [content["model_type"], "tfbert"]}
    if pipeline := _PIPELINES.get(architecture.rpartition("For")[2]):
        front["pipeline_tag"] = pipeline
    if "sentence_transformers" in content:
        front |= {"library_name": "sentence-transformers", "pipeline_tag": "text-ranking"}
    if sentence_modules.has_modules(folder):
        front |= {"library_name": "sentence-transformers", "pipeline_tag": "sentence-similarity"}

    about = [
        f"{_code(architecture)}: depth {content['num_hidden_layers']}, width {content['hidden_size']}, "
        f"{parameters:,} parameters",
        f"{'Cased' if cased else 'Uncased'} vocabulary of {content['vocab_size']:,} tokens",
    ]
    labels = [_code(label) for label in content.get("id2label", {}).values()]
    if len(labels) > _LABELS_SHOWN:
        labels = [*labels[:_LABELS_SHOWN], "and more"]
    if len(labels) > 1:
        about.append(f"Labels: {', '.join(labels)}")
    if "tfbert_abstention" in content:
        about.append("Abstains in tfbert and its exports. transformers has the same probabilities, but always answers")
    if card.started_from:
        about.append(f"Started from {_code(card.started_from)}")
    about.append(f"Saved by tfbert {__version__}")

    data = [f"{_prose(use)}:\n\n{_listed([_code(fact) for fact in facts])}" for use, facts in card.data.items()]
    scores = {name: value for name, value in card.scores.items() if isinstance(value, int | float)}
    sections = [
        f"---\n{yaml.safe_dump(front)}---",
        f"# A {family.title} model",
        _prose(card.note),
        _listed(about),
        "## Data",
        "\n\n".join(data) or "Not recorded.",
        "## Scores",
        "Accuracies, F1, correlations and search scores are in percent." if scores else "Not scored.",
        _listed([f"{_code(name)}: {round(value, 4):,}" for name, value in scores.items()]),
        "## Settings",
        _listed([f"{_code(name)}: {_code(value)}" for name, value in card.settings.items()]) or "Not recorded.",
        "## Limits",
        "Nothing has been measured beyond the scores above. The licences of the data and of any starting model apply.",
    ]
    if card.verdict:
        sections += ["## Verdict", _prose(card.verdict)]
    files.write_text(path, "\n\n".join(section for section in [*sections, _FOOTER] if section) + "\n")


def _listed(items: Sequence[str]) -> str:
    return "\n".join(f"- {item}" for item in items)


def _prose(text: str) -> str:
    """Text for Markdown, with every mark that could mean something there as a character reference."""
    return re.sub(r"[^\w .,:%'()-]|^-|:(?! )|(?<![^\W_])_|_(?![^\W_])|^\d+[.)]|www\.", _spelt_out, text.strip())


def _spelt_out(marks: re.Match[str]) -> str:
    return f"{marks[0][:-1]}&#{ord(marks[0][-1])};"


def _code(value: Any) -> str:
    """A code span, in which Markdown and HTML mean nothing."""
    text = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in str(value)) or " "
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"`{text}`" if len(fence) == 1 else f"{fence} {text} {fence}"
