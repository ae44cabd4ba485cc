"""What every family's config says of a model's shape, under the names of a Hugging Face config.json."""

import dataclasses
import operator
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from tfbert.errors import UserError

ACTIVATIONS = ("gelu", "gelu_new", "gelu_pytorch_tanh", "relu", "silu")


def alias(field: str) -> Any:
    """A property that gives a field its usual name, in a family that calls it otherwise."""
    return property(operator.attrgetter(field))


class EncoderConfig:
    """The base of each family's config, which is a frozen dataclass.

    The attributes below must be its fields, or properties that read them.
    """

    __dataclass_fields__: ClassVar[dict[str, Any]]
    model_type: ClassVar[str]
    # Keys with which transformers' model computes something else, and the one value that we compute.
    fixed_keys: ClassVar[Mapping[str, Any]] = {}
    # The keys that the config of a model from scratch must state.
    shape_keys: ClassVar[tuple[str, ...]] = (
        "num_hidden_layers",
        "hidden_size",
        "num_attention_heads",
        "intermediate_size",
    )
    # The keys under which transformers keeps the ids of a sequence's first and last tokens.
    first_token_keys: ClassVar[tuple[str, ...]] = ()
    last_token_keys: ClassVar[tuple[str, ...]] = ()
    needs_tokenizer_json: ClassVar[bool] = False  # Whether transformers reads no vocab.txt for this family.

    vocab_size: int
    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: int
    intermediate_size: int
    hidden_dropout_prob: float
    max_position_embeddings: int
    type_vocab_size: int
    initializer_range: float
    layer_norm_eps: float
    classifier_pooling: str = "cls"  # Or "mean": what a head for whole sequences reads.

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            _check_field(field, getattr(self, field.name))
        if self.hidden_size % self.num_attention_heads:
            raise UserError(
                f"hidden_size ({self.hidden_size}) must be a multiple of num_attention_heads "
                f"({self.num_attention_heads})."
            )

    @classmethod
    def from_dict(cls, content: Mapping[str, Any], source: str = "The config") -> Self:
        """Reads a config.json's content, refusing a model that would compute something else."""
        kind = content.get("model_type", cls.model_type)
        if kind != cls.model_type:
            raise UserError(f"{source} is a {kind!r} model, not a {cls.model_type!r} model.")
        for key, value in cls.fixed_keys.items():
            if content.get(key) not in (None, value):
                raise UserError(f"{source} sets {key} to {content[key]!r}, which tfbert does not support.")
        names = {field.name for field in dataclasses.fields(cls)}
        try:
            return cls(**{name: content[name] for name in names & content.keys()})
        except UserError as error:
            raise UserError(f"{source}: {error}") from error

    def with_dropout(self, rate: float | None) -> Self:
        """The config with every dropout at this rate. None leaves the rates as they are."""
        if rate is None:
            return self
        rates = {field.name: rate for field in dataclasses.fields(self) if "dropout" in field.name}
        return dataclasses.replace(self, **rates)

    @property
    def max_length(self) -> int:
        """The most tokens in a sequence."""
        return self.max_position_embeddings

    @property
    def head_range(self) -> float:
        """The deviation with which the last layer of a fine-tuning head starts."""
        return self.initializer_range

    def head_dropout(self, kind: str) -> float:
        """The dropout rate before the last layer of a head of this kind."""
        return 0 if kind == "span" else self.hidden_dropout_prob

    def check_length(self, max_length: int) -> None:
        if max_length > self.max_length:
            raise UserError(f"--max-length is {max_length}, but the model has {self.max_length} positions.")

    def check_pairs(self, remedy: str = "") -> None:
        """Refuses a model that cannot tell two texts apart. A family that needs no token types overrides this."""
        if self.type_vocab_size < 2:
            raise UserError(f"The model has a type_vocab_size of 1, so it cannot take pairs.{remedy}")


def _check_field(field: dataclasses.Field[Any], value: Any) -> None:
    """Every float of a config is a rate, a deviation or an epsilon, and so lies below 1."""
    least = 0 if field.name.endswith("_id") else 1
    if field.type is int and (type(value) is not int or value < least):
        raise UserError(f"{field.name} must be a whole number of at least {least}, not {value!r}.")
    is_share = field.type is float or (field.type == float | None and value is not None)
    if is_share and (not isinstance(value, int | float) or not 0 <= value < 1):
        raise UserError(f"{field.name} must be a number in [0, 1), not {value!r}.")
    if field.type is bool and type(value) is not bool:
        raise UserError(f"{field.name} must be true or false, not {value!r}.")
    if field.name.endswith(("_act", "activation")) and value not in ACTIVATIONS:
        raise UserError(f"{field.name} must be one of {', '.join(ACTIVATIONS)}, not {value!r}.")
