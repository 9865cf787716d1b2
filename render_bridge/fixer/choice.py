"""What `--fixer` and a sensor's `fixer` mean."""

import os
from pathlib import Path
from typing import get_args

import torch

from odyssey_jax.engine.sensor_choice import refiner_file
from odyssey_jax.errors import InputError
from render_bridge.fixer.backends import BackendName
from render_bridge.fixer.refiner import Fixer

_BACKENDS = get_args(BackendName)


def checked(choice: str | os.PathLike[str] | Fixer) -> str | Fixer:
    """A file becomes BACKEND:ABSOLUTE_PATH, which means the same in any process."""
    if isinstance(choice, Fixer):
        return choice
    text = os.fspath(choice) if isinstance(choice, os.PathLike) else str(choice)
    if text in ("auto", "off", *_BACKENDS):
        return text
    backend, _, file = refiner_file(text).partition(":")
    if backend not in _BACKENDS or not file:
        raise InputError(
            f"fixer is one of auto, off, {', '.join(_BACKENDS)}, FILE.safetensors or "
            f"BACKEND:FILE.safetensors, not {text!r}"
        )
    if not Path(file).is_file():
        raise InputError(f"{file}: no such file of a refiner's weights")
    return f"{backend}:{file}"


def opened(choice: str | Fixer, device: torch.device, *, reconstructed: bool) -> Fixer | None:
    """The refiner of a `checked` choice. "auto" leaves schematic images alone."""
    if isinstance(choice, Fixer):
        return choice
    if choice in ("auto", "off"):
        return Fixer.installed(device=device) if choice == "auto" and reconstructed else None
    backend, _, file = choice.partition(":")
    return Fixer.load(file or None, backend=backend, device=device)  # type: ignore[arg-type]
