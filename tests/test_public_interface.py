"""The API page is the contract, so the package must match it."""

import dataclasses
import inspect
import re
import subprocess
import sys
from pathlib import Path

import odyssey_jax as oj

ROOT = Path(__file__).parent.parent
PAGE = (ROOT / "docs" / "api.md").read_text()


def test_the_page_lists_exactly_the_exported_names():
    assert set(re.findall(r"\boj\.(\w+)", PAGE)) == set(oj.__all__)


def test_the_page_gives_each_function_its_parameters():
    for name, listed in re.findall(r"\| `oj\.(\w+)\((.*)\)` \|", PAGE):
        names = re.findall(r"(?:^|, )([a-z_]+)(?==|,|$)", listed)
        assert names == list(inspect.signature(getattr(oj, name)).parameters), name


def test_the_page_lists_every_rule():
    for group, values in vars(oj.Rules.official()).items():
        (row,) = re.findall(rf"^\| `{group}` \|(.*)$", PAGE.partition("## Rules")[2], re.MULTILINE)
        assert set(re.findall(r"`(\w+)`", row)) == {field.name for field in dataclasses.fields(values)}


def test_links_between_pages_lead_somewhere():
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        prose = re.sub(r"(?s)```.*?```", "", page.read_text())
        for target in re.findall(r"\]\((?!http|#)([^)#]+)", prose):
            assert (page.parent / target).exists(), (page.name, target)


def test_help_loads_no_jax():
    script = (
        "from odyssey_jax.cli.main import main\ntry: main(['--help'])\nfinally: print(sorted(sys.modules))"
    )
    printed = subprocess.run(
        [sys.executable, "-c", f"import sys\n{script}"], capture_output=True, text=True, check=True
    )
    assert "eval" in printed.stdout
    assert "'jax'" not in printed.stdout
