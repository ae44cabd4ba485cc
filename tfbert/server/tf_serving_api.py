"""TensorFlow Serving's REST API: predictions in rows or columns, a model's status, and its metadata."""

import base64
from collections.abc import Mapping
from typing import Any

import numpy as np
from google.protobuf import json_format

from tfbert.server.call import Call
from tfbert.server.model import Signature, Version
from tfbert.server.refusals import Refusal, as_strings, field
from tfbert.serving.signatures import DEFAULT

_as_text: Any = np.frompyfunc(bytes.decode, 1, 1)


def error(refusal: Refusal) -> Any:
    return {"error": str(refusal)}


def check_path(name: str, numbers: list[int], path: Mapping[str, Any]) -> None:
    """Refuses a URL that names another model than this one, or another version than these."""
    if path["name"] != name:
        raise Refusal(404, f"This server has only the model {name!r}.")
    if "label" in path:
        raise Refusal(400, "Versions have no labels here. Ask for a version by its number, or for none.")
    if "version" in path and path["version"].lstrip("0") not in [str(number).lstrip("0") for number in numbers]:
        raise Refusal(404, f"That version is not loaded. Version {numbers[0]} is.")


async def predict(call: Call, body: Mapping[str, Any]) -> Any:
    check_path(call.name, [call.version.number], call.request.path_params)
    if call.request.path_params["verb"] != "predict":
        raise Refusal(400, "The model's signatures are all for :predict.")
    if ("instances" in body) == ("inputs" in body):
        raise Refusal(400, 'Give either "instances" or "inputs", as in {"instances": [{"text": "Hello."}]}.')
    signature = await call.signature(field(body, "signature_name", str, "") or DEFAULT)
    names = sorted(signature.definition.inputs)
    if "instances" in body:
        call.check_rows(len(field(body, "instances", list)))
        columns = _of_rows(body["instances"], names)
    else:
        columns = _of_columns(body["inputs"], names)
    rows = len(columns[names[0]])
    call.check_rows(rows)
    if not rows:
        raise Refusal(400, "The request has no rows.")
    inputs = {name: _tensor(signature, name, values) for name, values in columns.items()}
    if len({values.shape for values in inputs.values()}) > 1:
        raise Refusal(400, f"{' and '.join(names)} must have the same shape.")
    found = await call.outputs(signature, inputs)
    outputs = {
        name: _as_text(x).tolist() if x.dtype == object else np.ascontiguousarray(x) for name, x in found.items()
    }
    key = "predictions" if "instances" in body else "outputs"
    if len(outputs) == 1:
        return {key: outputs.popitem()[1]}
    if "inputs" in body:
        return {key: outputs}
    return {key: [dict(zip(outputs, row, strict=True)) for row in zip(*outputs.values(), strict=True)]}


def _is_named(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() != {"b64"}


def _of_rows(instances: list[Any], names: list[str]) -> dict[str, list[Any]]:
    if len(names) == 1 and not any(map(_is_named, instances)):
        return {names[0]: instances}
    for index, instance in enumerate(instances):
        if not isinstance(instance, dict) or instance.keys() != {*names}:
            raise Refusal(400, f"Instance {index} must be an object with exactly these keys: {', '.join(names)}.")
    return {name: [instance[name] for instance in instances] for name in names}


def _of_columns(inputs: Any, names: list[str]) -> dict[str, list[Any]]:
    named = inputs if _is_named(inputs) else {names[0]: inputs}
    if named.keys() != {*names}:  # TensorFlow Serving passes over a further one, such as half of a pair.
        raise Refusal(400, f'"inputs" must be an object with exactly these keys: {", ".join(names)}.')
    return {name: field(named, name, list) for name in names}


def _tensor(signature: Signature, name: str, values: list[Any]) -> np.ndarray:
    try:
        if signature.takes_text:
            is_encoded = [isinstance(value, dict) and not _is_named(value) for value in values]
            pairs = zip(values, is_encoded, strict=True)
            return as_strings(name, [base64.b64decode(x["b64"], validate=True) if coded else x for x, coded in pairs])
        if all(isinstance(row, list) and {*map(type, row)} <= {int} for row in values):
            return np.array(values, np.int32)
    except (ValueError, TypeError, OverflowError):
        pass
    wanted = "valid Base64 under b64" if signature.takes_text else "lists of 32-bit integers, all of one length"
    raise Refusal(400, f'"{name}" must have {wanted}.')


def status(name: str, version: Version, broken: Mapping[int, str], path: Mapping[str, Any]) -> Any:
    states = {number: ("END", "UNKNOWN", reason) for number, reason in broken.items()}
    states[version.number] = "AVAILABLE", "OK", ""
    check_path(name, [version.number, *broken], path)
    return {
        "model_version_status": [
            {"version": str(number), "state": state, "status": {"error_code": code, "error_message": message}}
            for number, (state, code, message) in states.items()
            if int(path.get("version", number)) == number
        ]
    }


def metadata(name: str, version: Version, path: Mapping[str, Any]) -> Any:
    check_path(name, [version.number], path)
    definitions = json_format.MessageToDict(
        version.definitions(), always_print_fields_with_no_presence=True, preserving_proto_field_name=True
    )
    spec = {"name": name, "signature_name": "", "version": str(version.number)}
    return {"model_spec": spec, "metadata": {"signature_def": definitions}}
