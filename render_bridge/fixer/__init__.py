"""Fixer, the single-step diffusion model that cleans rendered images. See docs/fixer.md."""

from typing import TYPE_CHECKING

from odyssey_jax.entry_points import lazy_names

if TYPE_CHECKING:
    from render_bridge.fixer.pairs.run import make_pairs
    from render_bridge.fixer.refiner import Fixer
    from render_bridge.fixer.training.run import train_refiner

__all__ = ["Fixer", "make_pairs", "train_refiner"]
_EXPORTS = {".refiner": ("Fixer",), ".pairs.run": ("make_pairs",), ".training.run": ("train_refiner",)}
__getattr__, __dir__ = lazy_names(__name__, _EXPORTS, needs=("torch",), extra="render")
