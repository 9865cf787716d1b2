"""The loss of appendix B.2: L2 on the whole image, and LPIPS and a Gram term on crops."""

import torch
from jaxtyping import Float
from torch import Tensor, nn

from render_bridge.fixer.training.batches import Batch, Images
from render_bridge.quality.perceptual import Lpips

TERMS = "l2", "lpips", "gram"
GRAM_BLOCKS = 1 / 2.6, 1 / 4.8, 1 / 3.7, 1 / 5.6, 10 / 1.5  # the weights of VGG's blocks in nv-tlabs/Fixer


def terms(network: nn.Module, vgg: Lpips, batch: Batch, *, with_gram: bool) -> Float[Tensor, "terms pairs"]:
    """Without their weights. L2 is of colours from -1 to 1, as in nv-tlabs/Fixer."""
    renderings, real = (images.to(vgg.device) for images in (batch.renderings, batch.photographs))
    refined = network(2 * renderings - 1).float() / 2 + 0.5
    l2 = (2 * (refined - real)).square().mean(dim=(1, 2, 3))
    lpips = vgg(batch.lpips_crop.of(refined), batch.lpips_crop.of(real))
    gram = gram_distance(vgg, batch.gram_crop.of(refined), batch.gram_crop.of(real)) if with_gram else 0 * l2
    return torch.stack([l2, lpips, gram])


def gram_distance(vgg: Lpips, first: Images, second: Images) -> Float[Tensor, " pairs"]:
    """The sum over blocks l of b_l mean((F F^T - G G^T)^2) / (channels x pixels).

    F and G are the two images' features, as channels x pixels. It compares textures, wherever they lie.
    """
    distance = first.new_zeros(len(first))
    for weight, *both in zip(GRAM_BLOCKS, vgg.features(first), vgg.features(second), strict=True):
        with torch.autocast(first.device.type, enabled=False):  # bfloat16 would round the difference away
            ours, theirs = (features.float().flatten(2) for features in both)
            gap = ours @ ours.mT - theirs @ theirs.mT
        distance = distance + weight * gap.square().mean(dim=(1, 2)) / ours[0].numel()
    return distance
