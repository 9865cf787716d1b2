"""Fixer, the single-step diffusion model that cleans rendered images. See docs/fixer.md."""

from typing import TYPE_CHECKING

from odyssey_jax.entry_points import lazy_names

if TYPE_CHECKING:
    from render_bridge.fixer.pairs.run import make_pairs
    from render_bridge.fixer.refiner import Fixer

__all__ = ["Fixer", "make_pairs"]
__getattr__, __dir__ = lazy_names(
    __name__, {".refiner": ("Fixer",), ".pairs.run": ("make_pairs",)}, needs=("torch",), extra="render"
)
