"""Which flags each command takes, their values from Python's keywords, and their quick checks.

Nothing here loads TensorFlow, so a mistake is told at once.
"""

import importlib.util
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from tfbert import config, urls
from tfbert.commands.search.folder import IndexFolder
from tfbert.config import Settings, flag
from tfbert.config.options import Option, Setting
from tfbert.config.search import BM25
from tfbert.distributed.launcher import launched_rank
from tfbert.errors import UserError, suggestion
from tfbert.run.overwriting import Inputs, check_answers
from tfbert.run_folder import RunFolder
from tfbert.storage import check_url, hub, on_disk
from tfbert.storage.paths import find_files, find_local_model
from tfbert.storage.uploads import check_target
from tfbert.tasks import BUILT_IN, TASKS

Flags = Mapping[str, Setting]
Given = Mapping[str, Any]  # The values of the flags that the user gave, by their settings' names.

# Each also takes the settings of training whose `commands` name it.
_OWN_GROUPS: dict[str, tuple[type[Settings], ...]] = {
    "evaluate": (config.EvaluateSettings,),
    "predict": (config.PredictSettings, config.InputSettings, config.InferenceSettings),
    "export": (config.ExportTarget, config.ExportSettings),
    "serve": (config.ServeSettings, config.ExportSettings),
    "mine": (config.MineSettings,),
    "compare": (config.CompareSettings,),
    "select": (config.SelectSettings, config.InputSettings),
}
_LIKE = {"compare": "evaluate", "select": "predict", "serve": "predict"}  # These take the same settings of training.
INSPECTED = ("classify", "tag", "qa", "embed", "rerank")
_OF_READING = (
    *("header", "decimal_comma", "regression", "multi_label", "label_names"),
    *("tag_names", "offsets", "keep_tags", "respell_tags", "ignore_scores", "max_negatives"),
)
_CONFIG_HELP = (
    "Holds any of these flags, as `learning-rate: 1e-4`, and to pre-train perhaps `phases:`. A flag wins over the "
    "file, but not over a phase. Or a recipe's name."
)


def training_flags(task: str) -> Flags:
    """The flags of `pretrain` or of `finetune TASK`, with the task's defaults in place of the fields' own."""
    own = TASKS.settings_type(task)
    defaults = own.run_defaults if task in BUILT_IN else TASKS[task].defaults
    fields = [setting for group in (*config.TrainSettings.groups(), own) for setting in group.fields().values()]
    flags = {
        one.name: one._replace(default=defaults.get(one.name, one.default)) for one in fields if one.option.in_training
    }
    if task != "pretrain":
        del flags["synthetic_data"]
    if task != "pretrain" and not issubclass(own, config.PairSettings):
        del flags["mix"]
    if task != "pretrain" and "max_length" not in defaults:
        flags["max_length"] = config.ModelOverrides.fields()["max_length"]
    return flags | {"config": Setting("config", str, None, Option(_CONFIG_HELP, metavar="FILE.yaml"))}


def inspect_flags(task: str) -> Flags:
    """The flags of `inspect TASK`: those of training that say how its files are read."""
    own = TASKS.settings_type(task).fields()
    reads = {*config.FormatSettings.fields(), *_OF_READING}
    flags = {name: setting for name, setting in own.items() if name in reads or name.endswith("_column")}
    return {"train": config.DataSettings.fields()["train"], **flags}


def index_flags() -> Flags:
    shared = {
        name: setting for name, setting in config.ComputeSettings.fields().items() if "mine" in setting.option.commands
    }
    return config.IndexSettings.fields() | shared


def search_flags() -> Flags:
    return config.SearchSettings.fields() | config.JudgementSettings.fields()


def model_flags(command: str, tasks: Iterable[str] = BUILT_IN) -> Flags:
    """The flags of a command that uses a trained model of one of the tasks."""
    flags: dict[str, Setting] = {}
    for group in _OWN_GROUPS[command]:
        flags |= group.fields()
    flags |= config.ModelOverrides.fields()
    tasks = ["classify"] if command == "select" else tasks
    for fields in [*(TASKS.settings_type(task).fields() for task in tasks), config.ComputeSettings.fields()]:
        for name, setting in fields.items():
            if _LIKE.get(command, command) in setting.option.commands:
                flags.setdefault(name, setting)
    if command == "compare":  # Rounding must not tell two models apart.
        del flags["precision"]
    if command == "serve":  # It reads no files, and answers as an export does.
        others = {*config.ComputeSettings.fields(), *config.FormatSettings.fields()}
        return {name: setting for name, setting in flags.items() if name not in others}
    return flags


def overrides_in(command: str, given: Given) -> dict[str, Any]:
    """Those of a command's flags that overrule what the model or its run says."""
    others = {
        name for group in _OWN_GROUPS[command] for name in group.fields()
    } | config.ComputeSettings.fields().keys()
    return {name: value for name, value in given.items() if name not in others}


def from_keywords(flags: Flags, keywords: Given) -> dict[str, Any]:
    """A Python call's keywords as a command line would have given them. None leaves a flag out."""
    given = {}
    for name, value in keywords.items():
        if name not in flags:
            raise UserError(f"There is no keyword {name!r} here.{suggestion(name, flags)}")
        if value is None:
            continue
        setting = flags[name]
        value = tuple(map(setting.convert, value)) if setting.takes_several else setting.convert(value)
        if value is not False or len(setting.spellings) > 1:
            given[name] = value
    return given


def as_arguments(flags: Flags, given: Given) -> list[str]:
    """The command line that gives these values."""
    arguments = []
    for name, value in given.items():
        setting = flags[name]
        if setting.type is bool:
            arguments.append(setting.spellings[0 if value else 1])
        else:
            arguments += [f"{flag(name)}={one}" for one in (value if setting.takes_several else [value])]
    return arguments


def check_values(command: str, model: str, given: Given) -> None:
    """Refuses values out of bounds or at odds, and a MODEL that cannot be one. It asks nothing of the network."""
    for group in _OWN_GROUPS[command]:
        group.pick(given)
    config.ModelOverrides.pick(given)
    config.ComputeSettings.pick(given)
    for task in BUILT_IN:
        TASKS.settings_type(task).pick(overrides_in(command, given))
    if (command, model) != ("mine", BM25):
        _check_model(model)


def _check_model(model: str) -> None:
    if urls.is_url(model):
        check_url(model)
        return
    run = RunFolder(model)
    if run.is_run and not run.has_progress:
        run.newest_model()  # It says that the run has none yet.
    if not find_local_model(model):
        hub.require_name(model)


def _require_files(name: str, given: Given) -> None:
    if not find_files(given.get(name, ()), fetch=False):
        raise UserError(f"Give {flag(name)} FILES.")


def check_evaluate(model: str, given: Given) -> None:
    if Path(model, "index.json").expanduser().is_file():
        raise UserError(f"{model} is an index. `tfbert search {model} --eval FILE` scores it.")
    check_values("evaluate", model, given)
    _require_files("eval", given)
    for name in ("predictions", "mistakes"):
        if name in given:
            Inputs(given["eval"]).check_output(flag(name), given[name])
            _check_writable(name, given[name])


def check_compare(old: str, new: str, given: Given) -> None:
    for model in (old, new):
        check_values("compare", model, given)
    _require_files("eval", given)
    if "output" in given:
        refuse_array(given["output"])
        Inputs(given["eval"]).check_output("--output", given["output"])
        _check_writable("output", given["output"])


def check_selection(output: str | None) -> None:
    refuse_array(output or "")
    if output and Path(output).is_file():
        raise UserError(f"--output {output} exists, and may have been labelled since. Name a new file, or delete it.")


def refuse_array(output: str) -> None:
    if output.lower().endswith(".npy"):
        raise UserError("--output must be a table or JSON Lines, since it holds texts.")


def check_predict(model: str, given: Given, command: str = "predict") -> Path | None:
    """Returns the local file to read, or None for standard input."""
    source = input_file(given.get("input"))
    check_values(command, model, given)
    output = given.get("output")
    check_answers(source, Path(output) if output else None)
    if output:
        _check_writable("output", output)
        if output.lower().endswith(".npy") and given.get("skip_bad_records"):
            raise only_vectors(output)
    return source


def check_mine(model: str, given: Given) -> None:
    check_values("mine", model, given)
    _require_files("train", given)
    if model == BM25 and "margin" in given and "reranker" not in given:
        raise UserError("BM25's scores cannot tell an answer from a negative, so --margin needs a --reranker.")
    refuse_array(given["output"])
    Inputs([*given["train"], *given.get("corpus", ())]).check_output("--output", given["output"])
    _check_writable("output", given["output"])


def check_index(model: str, given: Given) -> None:
    settings = config.IndexSettings.pick(given)
    config.ComputeSettings.pick(given)
    _check_model(model)
    folder = IndexFolder(settings.output)
    Inputs(settings.corpus).check_output("--output", settings.output)
    if launched_rank() == 0:
        folder.require_room()
        check_target(settings.output, is_folder=True)


def check_search(query: str | None, given: Given) -> None:
    if "eval" in given and query is not None:
        raise UserError("--eval has its own queries. Leave out QUERY.")
    if "eval" not in given and (idle := sorted(given.keys() & config.JudgementSettings.fields().keys())):
        raise UserError(f"{flag(idle[0])} says how to read the file of --eval, and there is none.")


def check_export(model: str, given: Given) -> None:
    check_values("export", model, given)
    target = config.ExportTarget.pick(given)
    only_for_eval = overrides_in("export", model_flags("export")).keys() - model_flags("predict").keys()
    for_reading = sorted(only_for_eval & given.keys())
    if for_reading and not find_files(target.eval, fetch=False):
        raise UserError(f"{flag(for_reading[0])} says how to read the files of --eval, and there are none.")
    Inputs(target.eval).check_output("--output", target.output)
    if (target.quantize or target.onnx) and not all(map(importlib.util.find_spec, ("onnx", "onnxruntime"))):
        given_flag = "--quantize" if target.quantize else "--onnx"
        raise UserError(f"{given_flag} needs ONNX and its runtime: pip install onnx onnxruntime")


def check_serve(model: str, given: Given) -> None:
    check_values("serve", model, given)
    config.ServeSettings.pick(given).api_key()


def input_file(name: str | None) -> Path | None:
    """The local file that --input names, or None for standard input."""
    if name is None or name == "-":
        return None
    path = on_disk(name)
    if path.is_dir() or not path.exists():
        raise UserError(f"--input {name} {'is a directory' if path.is_dir() else 'does not exist'}.")
    return path


def only_vectors(output: str) -> UserError:
    return UserError(f"{output} would hold an embedding for every record: give --embed, and no --skip-bad-records.")


def _check_writable(name: str, output: str) -> None:
    if Path(output).is_dir():
        raise UserError(f"{flag(name)} {output} is a directory. Name a file in it.")
    if launched_rank() == 0:  # Only rank 0 will write it.
        check_target(output)
