"""The docs agree with the code and with each other. tests/test_docs_commands.py runs their examples."""

import inspect
import re
import runpy

import pytest

import tfbert
from tests.support import ROOT, all_commands

README = ROOT / "README.md"
PAGES = [README, *sorted(ROOT.glob("docs/*.md"))]
FLAGS_OF_OTHER_PROGRAMS = {
    "any": "--help",
    "pytest": "--all",
    "XLA": "--tf_xla_persistent_cache_directory",
    "horovodrun": "--gloo --min-np --max-np --host-discovery-script --elastic-timeout --blacklist-cooldown-range",
    "benchmarks": "--squad --sst2 --banking77",
    "kubectl and docker": "--server-side --from-literal --for --timeout --type --target",
    "curl": "--retry --retry-connrefused",
    "Slurm": "--gpus-per-task --pty --signal",
    "TensorFlow Serving": "--port --rest_api_port --model_name --model_base_path --max_num_load_retries",
}


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.S)


def links(page):
    """The file and the anchor, which may be empty, of each link within the repository."""
    found = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in found]


def anchors(page):
    """The anchors that GitHub makes of a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def flags_of_tfbert():
    params = [param for command in all_commands().values() for param in command.params]
    params = [param for param in params if not getattr(param, "hidden", False)]
    return {flag for param in params for flag in param.opts + param.secondary_opts if flag.startswith("--")}


def test_the_reference_is_current_and_has_each_flag_once():
    written = (ROOT / "docs/commands.md").read_text()
    script = runpy.run_path(str(ROOT / "scripts/make-reference"))
    assert written == script["reference"](), "Run scripts/make-reference."
    entries = re.findall(r"^- \*\*`(--.*?)`", written, re.M)
    listed = re.findall(r"--[\w-]+", " ".join(entries))
    assert sorted(listed) == sorted(flags_of_tfbert() - {"--version"})


def test_the_public_names_are_those_that_the_docs_list():
    rows = re.findall(r"^\| `tfbert\.(\w+)` \|(.*)", (ROOT / "docs/python.md").read_text(), re.M)
    listed = {module: set(re.findall(r"`(\w+)`", names)) for module, names in rows}
    modules = {name for name in tfbert.__all__ if inspect.ismodule(getattr(tfbert, name))}
    assert listed == {name: set(getattr(tfbert, name).__all__) for name in modules}
    [own] = re.findall(r"^\| `tfbert` \|(.*)", (ROOT / "docs/python.md").read_text(), re.M)
    assert set(re.findall(r"`(\w+)`", own)) == set(tfbert.__all__) - modules


def test_the_readme_and_every_guide_end_with_a_curl():
    guides = re.findall(r"^\| \[.*?\]\((docs/.*?)\)", README.read_text(), re.M)
    for page in {README, *(ROOT / name for name in guides)} - {ROOT / "docs/install.md"}:  # That has no model yet.
        assert re.search(r"\ncurl (.*\\\n)*.*\n```\n$", page.read_text()), page


def test_the_readme_links_to_every_page():
    assert {target for target, _ in links(README)} >= {page.resolve() for page in PAGES[1:]}


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_flags_exist(page):
    known = flags_of_tfbert() | set(" ".join(FLAGS_OF_OTHER_PROGRAMS.values()).split())
    assert set(re.findall(r"(?<![\w-])--[a-z][\w-]+", page.read_text())) <= known


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md", ROOT / "benchmarks/gpu/README.md"], ids=name_of)
def test_links_lead_to_files_and_headings(page):
    for target, anchor in links(page):
        assert target.exists()
        assert not anchor or anchor in anchors(target), target


def test_pages_that_the_code_names_exist():
    sources = [*ROOT.glob("tfbert/**/*.py"), *ROOT.glob("benchmarks/**/*.py"), *ROOT.glob("k8s/image/*")]
    named = {name for source in sources for name in re.findall(r"\bdocs/[\w-]+\.md", source.read_text())}
    assert named <= {name_of(page) for page in PAGES}
