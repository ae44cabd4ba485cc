"""Models that are named by URL."""

import re
from pathlib import Path

from tfbert import remote_run, urls
from tfbert.errors import StorageError, UserError
from tfbert.storage import Bucket, copies

_OTHER_FRAMEWORKS = re.compile(
    r".*\.(onnx|h5|msgpack|ot|tflite|gguf)|(onnx|openvino|coreml|checkpoint-\d+)/.*|(.*/)?\..*"
)
_CHECKPOINT_PART = re.compile(r"\.(index|meta|data-\d+-of-\d+)$")
_PICKLED = re.compile(r".*\.(bin|pt|pth)")


def fetch_run_if_any(url: str) -> None:
    if Bucket(url).entry("run.json") and not Bucket(url).entry("config.json"):
        remote_run.fetch_model(url)
    else:
        urls.fetched_copy(url).joinpath("run.json").unlink(missing_ok=True)


def fetch_folder(url: str, with_weights: bool = True) -> Path:
    """The copy of a model folder, or of the prefix of a checkpoint of Google's."""
    prefix = _CHECKPOINT_PART.sub("", url := urls.join(url))
    is_checkpoint = "/" in urls.split(prefix)[1] and Bucket(f"{prefix}.index").entry()
    bucket = Bucket(prefix.rpartition("/")[0] if is_checkpoint else url)
    if not (entries := bucket.listing()):
        raise UserError(
            f"{url} is a file. Give the model's folder." if bucket.entry() else f"There is no model folder {url}."
        )
    if not entries.keys() & {"config.json", "bert_config.json"}:  # It may be a whole bucket.
        raise UserError(f"{bucket.url} has no config.json, so it is not a model folder.")

    def is_wanted(name: str) -> bool:
        if _OTHER_FRAMEWORKS.fullmatch(name) or (name.endswith(".safetensors") and not with_weights):
            return False
        if name == "trainer.safetensors" or (_PICKLED.fullmatch(name) and "model.safetensors" in entries):
            return False
        is_of_another_checkpoint = _CHECKPOINT_PART.search(name) and not f"{bucket.url}/{name}".startswith(f"{prefix}.")
        return not (is_checkpoint and is_of_another_checkpoint)

    folder, wanted = urls.fetched_copy(bucket.url), {name: entry for name, entry in entries.items() if is_wanted(name)}
    try:
        copies.fetch_folder(bucket, wanted, folder, lambda name: name not in entries)
    except FileNotFoundError:
        raise StorageError(f"{url} changed while it was being fetched. Run the command again.") from None
    return urls.fetched_copy(url)
