"""The rasteriser of 3D Gaussian splatting (Kerbl et al., 2023), as gsplat's classic mode computes it.

A Gaussian has a mean mu [m], a covariance Sigma = R S S R^T from its rotation and scales, an opacity o and a
colour c, which spherical harmonics give for the direction of view. The camera's frame has x to the right, y
down and z ahead. With W as the rotation into that frame, and J as the Jacobian of the pinhole projection at
mu, the Gaussian becomes a splat on the image with the covariance [px^2]

    Sigma' = J W Sigma W^T J^T + 0.3 I

Splats are sorted by depth, and binned into tiles of 16 x 16 pixels. A pixel at the offset d_i from the centre
of splat i blends them front to back:

    alpha_i = min(0.999, o_i * exp(-d_i^T Sigma'_i^-1 d_i / 2))
    colour  = sum over i of  c_i * alpha_i * product over j < i of (1 - alpha_j)

It skips an alpha below 1/255, and stops when the product falls to 1e-4. `cpu.py` and `cuda.py` both do this.

An antialiased view adds 0.1 in place of 0.3, and multiplies o by sqrt(det(Sigma' - 0.1 I) / det Sigma').
`differentiable.py` draws the same images, and gives their gradients. `packed.py` draws those of plain colours
on a CPU, and skips what is hidden.
"""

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
