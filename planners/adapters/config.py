"""The agent YAML: which planner to run, and in which Python."""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from odyssey_jax.episode.tick import check_plan
from odyssey_jax.errors import InputError
from odyssey_jax.scene.file import check_file
from odyssey_jax.world.cameras import CAMERA_NAMES, Cameras

MAX_BYTES = 2**20
MAX_VALUES = 10_000  # once aliases are written out
INTERFACES = ("navsim", "nuplan")
DEFAULTS: dict[str, Any] = {
    "python": "",
    "path": [],
    "timeout_s": 60.0,
    "start_timeout_s": 600.0,
    "plan_dt": 0.5,
    "plan_poses": 8,
}
DEFAULTS_OF: dict[str, dict[str, Any]] = {
    "navsim": {"route": "", "device": "", "cameras": [], "camera_scale": 1.0},
    "nuplan": {"maps": "", "map_version": "nuplan-maps-v1.0"},
}
_OF_THE_MACHINE = ("python", "path", "timeout_s", "start_timeout_s", "maps")  # these may differ among shards
_TYPES = {str: "text", list: "a list", float: "a positive number", int: "a positive whole number"}


class _Loader(yaml.SafeLoader):
    """Reads `1e-4` as a number, as Hydra does, and refuses a key that is given twice."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        keys = [key.value for key, _ in node.value]
        if twice := [key for index, key in enumerate(keys) if key in keys[:index]]:
            raise InputError(f"the key {twice[0]!r} is given twice")
        return super().construct_mapping(node, deep)


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+$"), list("-+0123456789")
)


def read_config(file: Path) -> dict[str, Any]:
    """The file's keys and the defaults, checked. `interface` names the key that holds the planner."""
    try:
        check_file(file, max_bytes=MAX_BYTES)
        given = yaml.load(file.read_bytes(), _Loader)
        return _located(_checked(_expanded(given, iter(range(MAX_VALUES)))), file.absolute().parent)
    except (InputError, yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{file}: {error}") from None


def fingerprint(config: dict[str, Any], folder: Path) -> dict[str, Any]:
    """What decides the planner's plans. A file that it names, such as a checkpoint, counts by its content."""

    def hashed(node: Any) -> Any:
        if isinstance(node, dict):
            return {key: hashed(value) for key, value in node.items()}
        if isinstance(node, list):
            return [hashed(item) for item in node]
        if isinstance(node, str) and os.path.isfile(folder / node):  # noqa: PTH113 (long text is no error)
            with (folder / node).open("rb") as stream:
                return f"file {hashlib.file_digest(stream, 'sha256').hexdigest()[:16]}"
        return node

    return hashed({key: value for key, value in config.items() if key not in _OF_THE_MACHINE})


def _expanded(node: Any, budget: Iterator[int]) -> Any:
    """JSON values, with `~` and `${VARIABLE}` filled in."""
    if next(budget, None) is None:
        raise InputError(f"it has more than {MAX_VALUES:,} values")
    if isinstance(node, dict):
        return {str(key): _expanded(value, budget) for key, value in node.items()}
    if isinstance(node, list):
        return [_expanded(item, budget) for item in node]
    if node is None or isinstance(node, int | float):
        return node
    text = re.sub(r"\$\{([^}]*)\}", _variable, str(node))
    return str(Path(text).expanduser()) if text.startswith("~/") else text


def _variable(match: re.Match[str]) -> str:
    if match[1] not in os.environ:
        raise InputError(f"{match[0]} is not a variable of the environment")
    return os.environ[match[1]]


def _checked(given: Any) -> dict[str, Any]:
    found = [name for name in INTERFACES if isinstance(given, dict) and name in given]
    if len(found) != 1:
        raise InputError("an agent YAML has the key `python`, and either `navsim` or `nuplan`")
    (interface,), planner = found, given[found[0]]
    defaults = DEFAULTS | DEFAULTS_OF[interface]
    if unknown := sorted(given.keys() - {interface, *defaults}):
        raise InputError(f"unknown key {unknown[0]!r}; beside `{interface}` there are {', '.join(defaults)}")
    if not isinstance(planner, dict) or "." not in str(planner.get("_target_")):
        raise InputError(f"`{interface}` needs a key `_target_` with the class, such as package.module.Class")
    config = defaults | {key: value for key, value in given.items() if value is not None}
    if isinstance(config["path"], str):
        config["path"] = [config["path"]]
    for key, default in defaults.items():
        kinds, value = (int, float) if type(default) is float else (type(default),), config[key]
        if type(value) not in kinds or (int in kinds and not 0 < value < 1e6):
            raise InputError(f"`{key}` must be {_TYPES[type(default)]}, not {json.dumps(value)}")
    if config.get("route", "") not in ("", "features", "targets"):
        raise InputError(f"`route` is features or targets, not {config['route']!r}")
    Cameras(names=tuple(map(str, config.get("cameras") or CAMERA_NAMES)), scale=config.get("camera_scale", 1))
    check_plan(np.zeros((config["plan_poses"], 3)), config["plan_dt"])
    return config | {"interface": interface}


def _located(config: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Paths count from the YAML's folder. Links are kept, because a virtual environment's python is one."""
    python = shutil.which(folder / config["python"] if os.sep in config["python"] else config["python"])
    if python is None:
        raise InputError(f"`python` must name the planner's interpreter; {config['python']!r} is no program")
    paths = [folder / str(entry) for entry in config["path"]]
    maps = [folder / config["maps"]] if config.get("maps") else []
    if absent := [path for path in paths + maps if not path.is_dir()]:
        raise InputError(f"{absent[0]} is not a folder")
    located = {"python": os.fspath(python), "path": [str(path) for path in (*paths, folder)]}
    return config | located | ({"maps": str(maps[0])} if maps else {})
