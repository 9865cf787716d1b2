"""LTF and DiffusionDrive, the camera planners of TransFuser's family, guided by the route or the command."""

from typing import TYPE_CHECKING

from odyssey_jax.entry_points import lazy_names

if TYPE_CHECKING:
    from planners.transfuser.checkpoint import from_checkpoint
    from planners.transfuser.config import PUBLISHED, SMALL, Config
    from planners.transfuser.planner import DiffusionDrive, DiffusionDriveCommand, Ltf, LtfCommand, load

__all__ = [
    "PUBLISHED",
    "SMALL",
    "Config",
    "DiffusionDrive",
    "DiffusionDriveCommand",
    "Ltf",
    "LtfCommand",
    "from_checkpoint",
    "load",
]
__getattr__, __dir__ = lazy_names(
    __name__,
    {
        ".checkpoint": ("from_checkpoint",),
        ".config": ("PUBLISHED", "SMALL", "Config"),
        ".planner": ("DiffusionDrive", "DiffusionDriveCommand", "Ltf", "LtfCommand", "load"),
    },
)
