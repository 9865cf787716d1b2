"""Image metrics. An image is [height, width, 3], as uint8 or as floats from 0 to 1, in NumPy, JAX or torch.

Names load on first use, so that the command line starts without torch.
"""

from typing import TYPE_CHECKING

from odyssey_jax.entry_points import lazy_names

if TYPE_CHECKING:
    from render_bridge.quality.metrics import compare
    from render_bridge.quality.perceptual import lpips
    from render_bridge.quality.pixels import psnr, ssim
    from render_bridge.quality.sets import kid, squared_mmd

__all__ = ["KID_NETWORK", "LPIPS_NETWORK", "compare", "kid", "lpips", "psnr", "squared_mmd", "ssim"]
LPIPS_NETWORK, KID_NETWORK = "timm/vgg16.tv_in1k", "timm/inception_v3.tv_in1k"  # on the Hugging Face hub
NEEDS = ("torch", "skimage", "huggingface_hub", "safetensors")
_EXPORTS = {
    ".metrics": ("compare",),
    ".perceptual": ("lpips",),
    ".pixels": ("psnr", "ssim"),
    ".sets": ("kid", "squared_mmd"),
}
__getattr__, __dir__ = lazy_names(__name__, _EXPORTS, needs=NEEDS, extra="render")
