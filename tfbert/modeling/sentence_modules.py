"""What a sentence-transformers folder says of how its token vectors become one vector."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from tfbert import files
from tfbert.config import InferenceSettings
from tfbert.errors import UserError
from tfbert.modeling.weights import Safetensors, write_tensors

_LIST = "modules.json"
_OWN = "sentence_bert_config.json"
GENERAL = "config_sentence_transformers.json"
FILES = (_LIST, _OWN, GENERAL)
_OLDER_FLAGS = {  # In the order in which the modes' vectors are joined.
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_ACTIVATIONS = {"Identity": "linear", "Tanh": "tanh", "ReLU": "relu", "GELU": "gelu", "Sigmoid": "sigmoid"}
_KINDS_BY_PLACE = {0: ("Transformer",), 1: ("Pooling",)}
_ROLES = {"query": ("query",), "document": ("document", "passage", "corpus")}
_USUAL = {"module_input_name": "sentence_embedding", "module_output_name": "sentence_embedding", "use_residual": False}


class DenseModule(NamedTuple):
    """A linear layer that follows the pooling."""

    weight: np.ndarray  # [outputs, inputs]
    bias: np.ndarray | float
    activation: str  # By its name in Keras.


class SentenceModules(NamedTuple):
    """How a model turns a text into one vector. The defaults are for a folder without sentence-transformers' files."""

    poolings: tuple[str, ...] = ("mean",)  # Their vectors are joined.
    steps: tuple[DenseModule | None, ...] = ()  # What follows, in order. None scales to length 1.
    include_prompt: bool = True  # Whether a prompt's tokens are pooled.
    max_length: int | None = None
    lowercase: bool = False
    prompts: Mapping[str, str] = {}
    default_prompt: str = ""
    dimensions: int | None = None  # So many are kept.
    rescales: bool = False  # Whether those are scaled to length 1.
    compares_by_dot: bool = False  # Otherwise by cosine.

    @property
    def normalizes(self) -> bool:
        return bool(self.steps) and self.steps[-1] is None

    @property
    def digest(self) -> str:
        dense = [
            step and [step.weight.tolist(), np.asarray(step.bias).tolist(), step.activation] for step in self.steps
        ]
        fields = self._asdict() | {"steps": dense, "prompts": dict(self.prompts)}
        del fields["compares_by_dot"]  # It changes no vector.
        return files.digest(fields)

    def size(self, hidden_size: int) -> int:
        """The dimensions of its vectors."""
        widths = [len(self.poolings) * hidden_size, *(len(step.weight) for step in self.steps if step)]
        return min(widths[-1], self.dimensions or widths[-1])

    def as_role(self, role: str) -> Self:
        """The modules with the prompt for a "query" or a "document" as their default, as in `encode_query`."""
        named = (self.prompts[name] for name in _ROLES[role] if name in self.prompts)
        return self._replace(default_prompt=next(named, self.default_prompt))

    @property
    def has_roles(self) -> bool:
        """Whether a query or a document needs another prompt than the default."""
        return any(self.as_role(role).default_prompt != self.default_prompt for role in _ROLES)

    def overruled_by(self, flags: InferenceSettings, source: str, hidden_size: int) -> Self:
        """The modules as the user's flags change them. `source` names the model in messages."""
        modules = self
        if flags.pooling:
            if len(self.poolings) > 1 and any(self.steps):
                raise UserError(
                    f"The Dense module of {source} takes {' and '.join(self.poolings)}: leave out --pooling."
                )
            modules = modules._replace(poolings=(flags.pooling,))
        if flags.normalize not in (None, self.normalizes):
            modules = modules._replace(steps=(*self.steps, None) if flags.normalize else self.steps[:-1])
        if flags.dimensions:
            size = modules.size(hidden_size)
            if flags.dimensions > size:
                raise UserError(f"--dimensions is {flags.dimensions}, and the vectors of {source} have {size}.")
            modules = modules._replace(dimensions=flags.dimensions, rescales=modules.normalizes)
        if flags.prompt_name is not None and flags.prompt_name not in self.prompts:
            known = f"Its prompts are {', '.join(map(repr, self.prompts))}." if self.prompts else "Give --prompt TEXT."
            raise UserError(f"{source} has no prompt {flags.prompt_name!r}. {known}")
        prompt = flags.prompt if flags.prompt_name is None else self.prompts[flags.prompt_name]
        return modules if prompt is None else modules._replace(default_prompt=prompt)


def has_modules(folder: Path) -> bool:
    """Whether sentence-transformers would embed with the model. It gives a reranker such files too."""
    return (folder / _LIST).is_file() and _read_if_there(folder / GENERAL).get("model_type") != "CrossEncoder"


def write_modules(folder: Path, modules: SentenceModules, hidden_size: int) -> None:
    """Writes sentence-transformers' files, in the older form that every version of it reads."""
    flags: dict[str, Any] = {key: mode in modules.poolings for key, mode in _OLDER_FLAGS.items()}
    if modules.poolings != tuple(mode for key, mode in _OLDER_FLAGS.items() if flags[key]):  # Those have one order.
        flags = {"pooling_mode": [*modules.poolings]}
    kinds = ["Transformer", "Pooling", *("Dense" if step else "Normalize" for step in modules.steps)]
    paths = ["", *(f"{place}_{kind}" for place, kind in enumerate(kinds) if place)]
    listed = [
        {"idx": place, "name": str(place), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for place, (kind, path) in enumerate(zip(kinds, paths, strict=True))
    ]
    files.write_json(folder / _LIST, listed)
    files.write_json(folder / _OWN, {"max_seq_length": modules.max_length, "do_lower_case": modules.lowercase})
    default = next((name for name, prompt in modules.prompts.items() if prompt == modules.default_prompt != ""), None)
    general: dict[str, Any] = {"prompts": dict(modules.prompts), "default_prompt_name": default}
    general["similarity_fn_name"] = "dot" if modules.compares_by_dot else "cosine"
    if modules.dimensions:
        general["truncate_dim"] = modules.dimensions
    files.write_json(folder / GENERAL, general)
    pooling = {"word_embedding_dimension": hidden_size, **flags, "include_prompt": modules.include_prompt}
    files.write_json(folder / paths[1] / "config.json", pooling)
    for step, path in zip(modules.steps, paths[2:], strict=True):
        if step:
            _write_dense(folder / path, step)


def _write_dense(folder: Path, dense: DenseModule) -> None:
    activation = next(name for name, ours in _ACTIVATIONS.items() if ours == dense.activation)
    (outputs, inputs) = dense.weight.shape
    has_bias = isinstance(dense.bias, np.ndarray)
    config = {"in_features": inputs, "out_features": outputs, "bias": has_bias}
    files.write_json(folder / "config.json", config | {"activation_function": f"torch.nn.{activation}"})
    tensors = {"linear.weight": dense.weight}
    if has_bias:
        tensors["linear.bias"] = np.asarray(dense.bias)
    write_tensors(folder / "model.safetensors", tensors)


def module_files(folder: Path) -> list[str]:
    """The files of the modules that a folder lists, which must be fetched besides `FILES`."""
    paths = [path for _, path in _listed(folder) if path]
    return [f"{path}/{name}" for path in paths for name in ("config.json", "model.safetensors")]


def read_modules(folder: Path, source: str, hidden_size: int) -> SentenceModules:
    """Reads a folder's modules, and refuses any that tfbert cannot compute. `source` names the folder in messages."""
    listed = _listed(folder)
    kinds = [kind for kind, _ in listed]
    if kinds in ([], ["Transformer"]):
        return SentenceModules()
    for place, kind in enumerate(kinds):
        if kind not in _KINDS_BY_PLACE.get(place, ("Dense", "Normalize")):
            raise _unsupported(source, f"a {kind} module in place {place + 1}")
    own = _read_if_there(folder / _OWN)
    general = _read_if_there(folder / GENERAL)
    if unknown := [key for key in ("processing_kwargs", "query_length", "document_length") if own.get(key)]:
        raise _unsupported(source, unknown[0])
    pooling = files.read_json(folder / listed[1][1] / "config.json")
    poolings = _poolings(pooling, source)
    steps = []
    width = len(poolings) * hidden_size
    for kind, path in listed[2:]:
        step = _step(kind, folder / path, width, source)
        steps.append(step)
        width = len(step.weight) if step else width
    prompts = general.get("prompts") or {}
    default = general.get("default_prompt_name")
    are_texts = isinstance(prompts, dict) and all(isinstance(prompt, str) for prompt in prompts.values())
    if not are_texts or default not in (None, *prompts):
        raise UserError(
            f"In {folder / GENERAL}, prompts must be texts by their names, with default_prompt_name among them."
        )
    length = own.get("max_seq_length") or _read_if_there(folder / "tokenizer_config.json").get("model_max_length")
    for key, value in {"max_seq_length": length, "truncate_dim": general.get("truncate_dim")}.items():
        if value is not None and not (isinstance(value, int | float) and value >= 1):
            raise UserError(f"The {key} of {source} must be a positive number, not {value!r}.")
    return SentenceModules(
        poolings,
        tuple(steps),
        pooling.get("include_prompt", True),
        length and int(length),
        own.get("do_lower_case", False),
        prompts,
        prompts.get(default, ""),
        general.get("truncate_dim"),
        compares_by_dot=general.get("similarity_fn_name") in ("dot", "dot_product"),
    )


def _listed(folder: Path) -> list[tuple[str, str]]:
    """Each module's class and folder. The library's own classes go without their package, which has changed."""
    path = folder / _LIST
    if not path.is_file():
        return []
    modules = files.read_json_value(path)
    if not isinstance(modules, list) or not all(
        isinstance(module, dict) and isinstance(module.get("type"), str) and isinstance(module.get("path"), str)
        for module in modules
    ):
        raise UserError(f"{path} must list modules, each with a type and a path.")
    if outside := [module["path"] for module in modules if Path(module["path"]).name != module["path"]]:
        raise UserError(f"{path} names {outside[0]}, but a module's folder must lie beside it.")
    return [(_short_name(module["type"]), module["path"]) for module in modules]


def _short_name(kind: str) -> str:
    return kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else kind


def _read_if_there(path: Path) -> dict[str, Any]:
    return files.read_json(path) if path.is_file() else {}


def _unsupported(source: str, what: str) -> UserError:
    return UserError(f"The sentence-transformers model {source} has {what}, which tfbert does not support.")


def _poolings(config: Mapping[str, Any], source: str) -> tuple[str, ...]:
    named = config.get("pooling_mode") or [mode for key, mode in _OLDER_FLAGS.items() if config.get(key)] or "mean"
    modes = tuple(named) if isinstance(named, list) else (named,)
    if unknown := [mode for mode in modes if mode not in _OLDER_FLAGS.values()]:
        raise _unsupported(source, f"the pooling mode {unknown[0]!r}")
    return modes


def _step(kind: str, folder: Path, inputs: int, source: str) -> DenseModule | None:
    """Reads a module that follows the pooling. A Normalize module is None."""
    config = _read_if_there(folder / "config.json")
    if unusual := [key for key, usual in _USUAL.items() if config.get(key) not in (None, usual)]:
        raise _unsupported(source, f"a {kind} module that sets {unusual[0]}")
    if kind == "Normalize":
        return None
    activation = str(config.get("activation_function", "torch.nn.Tanh"))
    if not activation.startswith("torch.nn.") or activation.rpartition(".")[2] not in _ACTIVATIONS:
        raise _unsupported(source, f"a Dense module with {activation}")
    path = folder / "model.safetensors"
    if not path.is_file():
        raise UserError(
            f"{source} has no {folder.name}/model.safetensors, and tfbert never opens a pickle. If you trust the "
            "model, `SentenceTransformer(MODEL).save(FOLDER)` converts it."
        )
    stored = Safetensors(path)
    if stored.shapes.get("linear.weight", [])[1:] != [inputs]:
        raise UserError(f"{path} has no linear.weight for vectors of {inputs}.")
    bias = stored.read("linear.bias").astype(np.float32) if "linear.bias" in stored.shapes else 0.0
    return DenseModule(
        stored.read("linear.weight").astype(np.float32), bias, _ACTIVATIONS[activation.rpartition(".")[2]]
    )
