import inspect
import re

import pytest

import tfbert
from tests.labelled import write_lines
from tests.support import BERT_TINY, ROOT, all_commands, published, toy_text
from tfbert.modeling import ModelFolder, save_model
from tfbert.modeling.weights import named_weights

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = [
    pytest.param(code, id=page.name)
    for page in PAGES
    if page.name != "families.md"  # tests/modeling/test_families.py runs its example.
    for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.S)
]


@pytest.mark.slow
@pytest.mark.parametrize("code", EXAMPLES)
def test_python_examples_train(code, tmp_path, monkeypatch):
    published(BERT_TINY)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "corpus.txt").write_text(toy_text(50))
    for name in ("counts.jsonl", "counts-dev.jsonl"):
        write_lines(tmp_path / name, [{"text": "ba " * count, "count": count} for count in range(9)])
    for name in ("train.csv", "dev.csv"):
        (tmp_path / name).write_text("text,label\nA fine film.,good\nA dull film.,bad\n")
    names = {}
    exec(code, names)
    if "scores" in names:
        assert names["scores"]["step"] > 0 < names["scores"]["absolute_loss"]
    elif isinstance(names["model"], tfbert.Model):
        assert (tmp_path / "serving/topics/1/saved_model.pb").is_file()
    else:
        assert names.get("trainer", names["model"]).optimizer.iterations.numpy() > 0
    if "folder" in names:
        save_model("saved", names["model"], names["folder"].config, names["vocabulary"])
        assert ModelFolder.find("saved").weight_names == named_weights(names["model"]).keys()


def test_the_public_names_are_those_that_the_docs_list():
    rows = re.findall(r"^\| `tfbert\.(\w+)` \|(.*)", (ROOT / "docs/python.md").read_text(), re.M)
    listed = {module: set(re.findall(r"`(\w+)`", names)) for module, names in rows}
    modules = {name for name in tfbert.__all__ if inspect.ismodule(getattr(tfbert, name))}
    assert listed == {name: set(getattr(tfbert, name).__all__) for name in modules}
    [own] = re.findall(r"^\| `tfbert` \|(.*)", (ROOT / "docs/python.md").read_text(), re.M)
    assert set(re.findall(r"`(\w+)`", own)) == set(tfbert.__all__) - modules


def test_the_readme_lists_every_page():
    assert set(re.findall(r"^\| \[.*\(docs/(.*?)\)", PAGES[0].read_text(), re.M)) == {page.name for page in PAGES[1:]}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_flags_and_links_exist(page):
    commands = all_commands().values()
    known = {flag for command in commands for param in command.params for flag in param.opts + param.secondary_opts}
    others = {"--help", "--all", "--dist", "--gloo", "--xla_dump_to", "--tf_xla_persistent_cache_directory"}
    others |= {"--min-np", "--max-np", "--host-discovery-script", "--elastic-timeout", "--blacklist-cooldown-range"}
    others |= {"--corpus", "--squad", "--cases", "--parts", "--sst", "--banking", "--data"}  # Of the benchmarks.
    others |= {"--server-side", "--for", "--timeout", "--type", "--target", "--from-env-file"}  # Of kubectl and docker.
    others |= {"--dir", "--tag_set", "--signature_def", "--input_exprs"}  # Of saved_model_cli.
    others |= {"--port", "--rest_api_port", "--model_name", "--model_base_path"}  # Of the server.
    others.add("--max_num_load_retries")
    assert set(re.findall(r"(?<![\w-])--[a-z][a-z_-]+", page.read_text())) <= known | others
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.S)
    for target in re.findall(r"\]\((?!http)([^)#]+)", prose):
        assert (page.parent / target).exists()
