import configparser
import re
import shutil
import subprocess
import sys
import zipfile

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support import ROOT


def test_the_wheel_holds_all_of_the_package_and_nothing_else(tmp_path):
    source = tmp_path / "source"
    for name in ("tfbert", "tests"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__", ".*"))
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    expected = {path.relative_to(source).as_posix() for path in (source / "tfbert").rglob("*") if path.is_file()}
    build = f"from setuptools import build_meta; build_meta.build_wheel({str(tmp_path)!r})"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("tfbert-*-py3-none-any.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected


def test_nothing_sends_users_to_the_package_of_our_name_on_pypi():
    by_name = re.compile(
        r"(?i:upgrad\w+|updat\w+|install) +((--\S+|-[Uq]) +)*['\"`]?tfbert(?![\w/-])|\btfbert(\[|[=>~]=)"
    )
    folders = ("tfbert", "docs", "scripts", "k8s", "benchmarks")
    paths = [*ROOT.glob("*.md"), *(path for name in folders for path in (ROOT / name).rglob("*"))]
    texts = {path: path.read_text(errors="replace") for path in paths if path.is_file() and path.suffix != ".pyc"}
    found = {path: by_name.search(" ".join(text.split())) for path, text in texts.items()}
    assert not {path: match[0] for path, match in found.items() if match}


def test_every_range_is_closed_and_holds_the_tested_version():
    (setup := configparser.ConfigParser()).read(ROOT / "setup.cfg")
    listed = "\n".join([setup["options"]["install_requires"], *setup["options.extras_require"].values()])
    pins = re.findall(r"^(\S+)==(\S+)", (ROOT / "constraints.txt").read_text(), re.MULTILINE)
    tested = {canonicalize_name(name): version for name, version in pins}
    for needed in map(Requirement, filter(None, listed.splitlines())):
        assert {bound.operator for bound in needed.specifier} == {">=", "<"}, needed
        if version := tested.get(canonicalize_name(needed.name)):
            assert version in needed.specifier, needed
