"""Load on first use what a package has registered with the simulator, and a package's public names."""

import importlib.metadata
import importlib.util
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from odyssey_jax.errors import import_extra

_PLANNERS = "planners"


def load_entry(entry: importlib.metadata.EntryPoint) -> Any:
    """Our own `planners` are taken from beside this package, whatever comes first on the path.

    The official release has its users put a folder with a package of that name on PYTHONPATH.
    """
    if entry.module.partition(".")[0] == _PLANNERS and _PLANNERS not in sys.modules:
        spec = PathFinder.find_spec(_PLANNERS, [str(Path(__file__).parents[1])])
        if spec and spec.loader:
            sys.modules[_PLANNERS] = package = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(package)
    return entry.load()


def lazy_names(
    package: str, exports: Mapping[str, Sequence[str]], *, needs: Sequence[str] = (), extra: str = ""
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """A package's `__getattr__` and `__dir__`, with which the command line starts without JAX or torch.

    `exports` has the names of each module, which is given relative to the package. `needs` are the libraries
    of an `extra`, whose absence is then explained.
    """
    module_of = {name: module for module, names in exports.items() for name in names}

    def attribute(name: str) -> Any:
        if name not in module_of:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        for library in needs:
            import_extra(library, extra)
        return getattr(importlib.import_module(module_of[name], package), name)

    return attribute, lambda: sorted(sys.modules[package].__all__)
