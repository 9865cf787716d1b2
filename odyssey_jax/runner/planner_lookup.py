"""Find a planner by name, and say where its own code fails."""

import contextlib
import importlib
import importlib.metadata
import importlib.util
import inspect
import os
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from odyssey_jax.errors import InputError
from odyssey_jax.runner.host_planner import HostPlanner
from odyssey_jax.world.interfaces import FunctionPlanner, Planner, as_planner

ENTRY_POINTS = "odyssey_jax.planners"
FILE_ENTRY_POINTS = "odyssey_jax.planner_files"  # what makes a planner of a file, by its suffix
_NOT_THE_USERS = ("odyssey_jax", "jax", "importlib", "contextlib")  # packages left out of a traceback


def resolve_planner(planner: Any) -> Planner | HostPlanner:
    """The planner of either kind that a name, a class, a function or a planner stands for."""
    planner = find_planner(planner) if isinstance(planner, str | os.PathLike) else planner
    if inspect.isclass(planner) and issubclass(planner, HostPlanner | Planner):
        try:
            return planner()
        except InputError:
            raise
        except Exception as error:
            raise _explained(f"cannot make the planner {planner.__name__}()", error) from error
    return planner if isinstance(planner, HostPlanner) else as_planner(planner)


def find_planner(name: str | os.PathLike) -> Any:
    """The object that a registered name, `file.py:name`, `module:name` or an agent YAML stands for."""
    name = os.fsdecode(name)
    for reader in importlib.metadata.entry_points(group=FILE_ENTRY_POINTS):
        if name.lower().endswith(f".{reader.name}"):
            return _load_registered(reader)(Path(name))
    registered = {entry.name: entry for entry in importlib.metadata.entry_points(group=ENTRY_POINTS)}
    if name in registered:
        return _load_registered(registered[name])
    source, _, attribute = name.rpartition(":")
    if not source:
        raise InputError(
            f"no planner {name!r}: give one of {', '.join(sorted(registered))}, "
            "file.py:name, module:name or agent.yaml"
        )
    try:
        module = _import_file(Path(source)) if source.endswith(".py") else importlib.import_module(source)
    except Exception as error:
        raise _explained(f"cannot import the planner {name!r}", error) from error
    if not hasattr(module, attribute):
        raise InputError(f"{source} has no {attribute!r}")
    return getattr(module, attribute)


def name_of(planner: Any) -> str:
    """What results call a planner."""
    if isinstance(planner, FunctionPlanner):
        planner = planner.function
    if isinstance(planner, str | os.PathLike):
        return os.fsdecode(planner)
    return getattr(planner, "__name__", type(planner).__name__)


@contextlib.contextmanager
def blaming(planner: Planner | HostPlanner) -> Iterator[None]:
    """An exception that comes out of the planner's `init` or `plan`, as in tracing, becomes an InputError."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        methods = [getattr(inspect.unwrap(one), "__code__", None) for one in (planner.init, planner.plan)]
        if any(frame.f_code in methods for frame, _ in traceback.walk_tb(error.__traceback__)):
            raise _explained(f"cannot run the planner {name_of(planner)}", error) from error
        raise


def _explained(failure: str, error: Exception) -> InputError:
    """The failure, with the user's own part of the traceback."""
    frames = traceback.StackSummary.extract(
        (frame, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _NOT_THE_USERS
    )
    where = "\n" + "".join(frames.format()) if frames else " "
    return InputError(f"{failure}:{where}{type(error).__name__}: {error}")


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
