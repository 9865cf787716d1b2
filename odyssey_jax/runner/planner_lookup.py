"""Find a planner by name."""

import importlib
import importlib.metadata
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from odyssey_jax.errors import InputError
from odyssey_jax.world.interfaces import FunctionPlanner

ENTRY_POINTS = "odyssey_jax.planners"


def find_planner(name: str) -> Any:
    """The object that a registered name, `file.py:name` or `module:name` stands for."""
    registered = {entry.name: entry for entry in importlib.metadata.entry_points(group=ENTRY_POINTS)}
    if name in registered:
        return _load_registered(registered[name])
    source, _, attribute = name.rpartition(":")
    if not source:
        raise InputError(
            f"no planner {name!r}: give one of {', '.join(sorted(registered))}, file.py:name or module:name"
        )
    try:
        module = _import_file(Path(source)) if source.endswith(".py") else importlib.import_module(source)
    except (ImportError, SyntaxError, OSError) as error:
        raise InputError(f"cannot import the planner {name!r}: {error}") from error
    if not hasattr(module, attribute):
        raise InputError(f"{source} has no {attribute!r}")
    return getattr(module, attribute)


def name_of(planner: Any) -> str:
    """What results call a planner."""
    if isinstance(planner, FunctionPlanner):
        planner = planner.function
    return planner if isinstance(planner, str) else getattr(planner, "__name__", type(planner).__name__)


def _load_registered(entry: importlib.metadata.EntryPoint) -> Any:
    try:
        return entry.load()
    except ImportError as error:
        package = entry.module.partition(".")[0]
        found = getattr(sys.modules.get(package), "__file__", None)
        advice = f"; if {found} is your own, rename it: it hides the package {package!r}" if found else ""
        raise InputError(f"cannot import the planner {entry.name!r}: {error}{advice}") from error


def _import_file(path: Path) -> ModuleType:
    """Import a file under a private name. As with a script, it can import the files beside it."""
    spec = importlib.util.spec_from_file_location(f"_odyssey_planner_{path.stem}", path)
    assert spec is not None and spec.loader is not None
    sys.path.append(str(path.resolve().parent))
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
