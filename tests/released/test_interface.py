"""What `interface.txt` lists keeps working. A line is taken back only with a step in `CHANGELOG.md`."""

import contextlib
import importlib
import importlib.metadata
import inspect
import io
import re
import typing
from pathlib import Path

import pytest

import odyssey_jax as oj
from odyssey_jax.cli import import_
from odyssey_jax.cli.main import COMMANDS, ENTRY_POINTS, main

LINES = Path(__file__).with_name("interface.txt").read_text().splitlines()
NAMES = [line for line in LINES if not line.startswith("odyssey ")]
FLAGS = {
    tuple(word for word in words if word[0] != "-"): {word for word in words if word[0] == "-"}
    for _, *words in (line.split() for line in LINES if line.startswith("odyssey "))
}


def resolve(name):
    """The object at `module:a.b`. A field of a class stands for its type."""
    module, path = name.split(":")
    found = importlib.import_module(module)
    for part in path.split("."):
        fields = typing.get_type_hints(found) if inspect.isclass(found) else {}
        found = fields[part] if part in fields else getattr(found, part)
    return found


def commands():
    added = [entry.name for entry in importlib.metadata.entry_points(group=ENTRY_POINTS)]
    return [tuple(name.split()) for name in (*COMMANDS, *added)] + [
        ("import", name) for name in import_.FORMATS
    ]


def flags_of(command):
    with contextlib.redirect_stdout(io.StringIO()) as printed, pytest.raises(SystemExit):
        main([*command, "--help"])
    return set(re.findall(r"^..(--[a-z][a-z-]*)", printed.getvalue(), re.MULTILINE))


def positional(signature):
    return [name for name, one in signature.items() if one.kind <= one.POSITIONAL_OR_KEYWORD]


@pytest.mark.parametrize("module", sorted({line.partition(":")[0] for line in NAMES}))
def test_every_released_call_still_means_the_same(module):
    if module.startswith("render_bridge") or module.endswith(".gym"):
        pytest.importorskip("gymnasium" if module.endswith(".gym") else "numba")
    for name, _, listed in (line.partition("(") for line in NAMES if line.startswith(f"{module}:")):
        found = resolve(name)
        if not listed:
            continue
        then = inspect.signature(eval(f"lambda {listed[:-1]}: None")).parameters
        now = {key: one for key, one in inspect.signature(found).parameters.items() if key != "self"}
        assert positional(now)[: len(positional(then))] == positional(then), name
        assert all(now[key].default is not inspect.Parameter.empty for key in now.keys() - then.keys()), name
        for key, one in then.items():
            assert key in now, (name, key)
            assert one.default in (one.empty, ...) or now[key].default == one.default, (name, key)


@pytest.mark.parametrize("command", FLAGS, ids=" ".join)
def test_a_command_has_exactly_its_released_flags(command):
    assert flags_of(command) == FLAGS[command]
    assert FLAGS[command] or command == ("import",)


def test_nothing_is_exported_without_being_pinned():
    assert set(oj.__all__) <= {match[1] for line in NAMES if (match := re.match(r"odyssey_jax:(\w+)", line))}
    assert set(commands()) == set(FLAGS)


def test_the_built_in_planners_keep_their_names():
    names = importlib.metadata.entry_points(group="odyssey_jax.planners").names
    assert names >= {"camera", "expert", "learned", "learned-command", "log", "route", "stand"}
