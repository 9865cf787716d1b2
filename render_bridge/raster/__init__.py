"""Two rasterisers behind one function. Both compute gsplat's classic mode."""

from collections.abc import Sequence

from jaxtyping import Float
from torch import Tensor

from odyssey_jax.errors import import_extra
from render_bridge.raster.views import View


def rasterize(views: Sequence[View], *, width: int, height: int) -> Float[Tensor, "views height width 4"]:
    """Colour over black, and coverage. The work is done on the device that holds the Gaussians."""
    if any(part.gaussians.means.is_cuda for view in views for part in view.parts):
        import_extra("gsplat", "cuda")
        from render_bridge.raster import cuda

        return cuda.rasterize(views, width, height)
    from render_bridge.raster import cpu

    return cpu.rasterize(views, width, height)
