"""Cameras for odyssey-jax: Gaussian splatting and Fixer, fed from the JAX world over DLPack.

Names load on first use, so that the command line starts without torch.
"""

from typing import TYPE_CHECKING

from odyssey_jax.entry_points import lazy_names

if TYPE_CHECKING:
    from render_bridge.dlpack import to_jax, to_torch
    from render_bridge.files import load_gaussians
    from render_bridge.files.archive import save_gaussians
    from render_bridge.reconstruct.run import reconstruct_log
    from render_bridge.sensor import SplatSensor
    from render_bridge.synthetic import synthetic_gaussians

__all__ = [
    "SplatSensor",
    "load_gaussians",
    "reconstruct_log",
    "save_gaussians",
    "synthetic_gaussians",
    "to_jax",
    "to_torch",
]
_EXPORTS = {
    ".dlpack": ("to_jax", "to_torch"),
    ".files": ("load_gaussians",),
    ".files.archive": ("save_gaussians",),
    ".reconstruct.run": ("reconstruct_log",),
    ".sensor": ("SplatSensor",),
    ".synthetic": ("synthetic_gaussians",),
}
__getattr__, __dir__ = lazy_names(__name__, _EXPORTS, needs=("torch", "numba", "plyfile"), extra="render")
