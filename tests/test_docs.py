import re

import pytest

from tests.support import BERT_TINY, ROOT, published, toy_text
from tfbert.cli.main import cli

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = [
    pytest.param(code, id=page.name)
    for page in PAGES
    for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.S)
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_python_examples_train(code, tmp_path, monkeypatch):
    published(BERT_TINY)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "corpus.txt").write_text(toy_text(50))
    names = {}
    exec(code, names)
    assert names.get("trainer", names["model"]).optimizer.iterations.numpy() > 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_flags_and_links_exist(page):
    commands = [found for entry in cli.commands.values() for found in getattr(entry, "commands", {0: entry}).values()]
    known = {flag for command in commands for param in command.params for flag in param.opts + param.secondary_opts}
    others = {"--help", "--all", "--gloo"}
    others |= {"--min-np", "--max-np", "--host-discovery-script", "--elastic-timeout", "--blacklist-cooldown-range"}
    others |= {"--corpus", "--squad", "--cases", "--parts"}  # Of the benchmarks.
    others |= {"--server-side", "--for", "--timeout", "--type", "--target"}  # Of kubectl and docker.
    others |= {"--dir", "--tag_set", "--signature_def", "--input_exprs"}  # Of saved_model_cli.
    others |= {"--port", "--rest_api_port", "--model_name", "--model_base_path"}  # Of the server.
    assert set(re.findall(r"(?<![\w-])--[a-z][a-z_-]+", page.read_text())) <= known | others
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.S)
    for target in re.findall(r"\]\((?!http)([^)#]+)", prose):
        assert (page.parent / target).exists()
