"""Errors that a user can mend. The command line prints them without a traceback."""

import importlib
from types import ModuleType


class InputError(ValueError):
    """A file, scene, planner or option cannot be used. The message names it and the cause."""


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(f"this needs {module} ({error}): pip install 'odyssey-jax[{extra}]'") from error
