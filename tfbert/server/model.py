"""A version of a model as the server holds it, and one that is made of a model folder."""

import re
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow_serving.apis import get_model_metadata_pb2

from tfbert.errors import UserError
from tfbert.server.refusals import Refusal
from tfbert.serving import Served
from tfbert.serving.embedding import PROMPT_NAME, ROLES
from tfbert.serving.saved_model import describe
from tfbert.serving.signatures import DEFAULT, signature_tracers

Arrays = Mapping[str, np.ndarray]  # Each has a row for each item. Strings are UTF-8 bytes.
_BROKEN_RULE = re.compile(r"assertion failed: \[(.*?\.)\]")


class Signature(NamedTuple):
    definition: Any  # A SignatureDef.
    function: Callable[[Arrays], Arrays]

    @property
    def takes_text(self) -> bool:
        return all(tensor.dtype == tf.string for tensor in self.definition.inputs.values())

    def __call__(self, inputs: Arrays) -> Arrays:
        try:
            outputs = self.function(inputs)
        except tf.errors.InvalidArgumentError as error:
            if rule := _BROKEN_RULE.search(error.message):
                raise Refusal(400, rule[1]) from None
            raise
        if not all(np.isfinite(values).all() for values in outputs.values() if values.dtype.kind == "f"):
            raise Refusal(500, "The model's outputs are not numbers. It is damaged, or its training has diverged.")
        return outputs


class Version:
    """A model's signatures, each of which is made ready when it is first asked for.

    Attributes:
        description: What an export has in its tfbert.json.
        runtime: What runs the default signature.
        ready: The signatures that have been asked for.
    """

    def __init__(
        self, number: int, description: Mapping[str, Any], runtime: str, openers: Mapping[str, Callable[[], Signature]]
    ) -> None:
        self.number = number
        self.description = description
        self.runtime = runtime
        self.names = list(openers)
        self.ready: dict[str, Signature] = {}
        self._openers = openers
        self._opening = threading.Lock()

    def signature(self, name: str) -> Signature:
        """It may take seconds, unless it is `ready`."""
        if name not in self.names:
            raise Refusal(400, f'"signature_name" must be one of {", ".join(self.names)}.')
        with self._opening:
            if name not in self.ready:
                self.ready[name] = _warmed_up(self._openers[name]())
        return self.ready[name]

    def warm_up(self, names: Iterable[str] = ()) -> "Version":
        """Readies the default signature, and those of the others that it has."""
        try:
            for name in {DEFAULT, *names} & {*self.names}:
                self.signature(name)
        except Refusal as refusal:
            raise UserError(str(refusal)) from None
        return self

    def definitions(self) -> Any:
        return get_model_metadata_pb2.SignatureDefMap(
            signature_def={name: self._definition(name) for name in self.names}
        )

    def _definition(self, name: str) -> Any:
        return self.signature(name).definition


def _warmed_up(signature: Signature) -> Signature:
    def sample(name: str) -> np.ndarray:
        if not signature.takes_text:
            return np.full([2, 3], name != "token_type_ids", np.int32)
        return np.array([ROLES[0].encode() if name == PROMPT_NAME else text for text in (b"a [MASK] b", b"")], object)

    signature({name: sample(name) for name in signature.definition.inputs})
    return signature


def traced_version(served: Served) -> Version:
    """A model that has not been exported, with the signatures that its export would have."""

    def opener(trace: Callable[[], Any]) -> Callable[[], Signature]:
        return lambda: _as_signature(trace())

    openers = {name: opener(trace) for name, trace in signature_tracers(served).items()}
    return Version(1, describe(served), "tensorflow", openers)


def _as_signature(traced: Any) -> Signature:
    def described(tensors: Mapping[str, Any]) -> dict[str, Any]:
        return {
            name: tf.compat.v1.TensorInfo(name=name, dtype=x.dtype.as_datatype_enum, tensor_shape=x.shape.as_proto())
            for name, x in tensors.items()
        }

    def run(inputs: Arrays) -> Arrays:
        outputs = traced(**{name: tf.constant(values) for name, values in inputs.items()})
        return {name: values.numpy() for name, values in outputs.items()}

    definition = tf.compat.v1.saved_model.build_signature_def(
        described(traced.structured_input_signature[1]),
        described(traced.structured_outputs),
        tf.saved_model.PREDICT_METHOD_NAME,
    )
    return Signature(definition, run)
