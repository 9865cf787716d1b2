"""Planners that learn. `train` and `load` serve every kind of them."""

from typing import TYPE_CHECKING

from odyssey_jax.entry_points import lazy_names

if TYPE_CHECKING:
    from planners.learned.planner import Learned, LearnedCommand
    from planners.training.loop import train
    from planners.training.weights import load

__all__ = ["Learned", "LearnedCommand", "load", "train"]
__getattr__, __dir__ = lazy_names(
    __name__,
    {
        ".planner": ("Learned", "LearnedCommand"),
        "..training.loop": ("train",),
        "..training.weights": ("load",),
    },
)
