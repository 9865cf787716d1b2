"""Reduce the published DiT to the plain transformer of `transformer.py`, with the same output.

Fixer's text input is all zeros and no layer has a bias, so cross-attention adds exactly nothing. Its timestep
is fixed, so each sub-layer's modulation is three constant vectors. In

    x + gate * f(LayerNorm(x) * (1 + scale) + shift)

scale and shift become the norm's own weight and bias, and the gate scales the rows of f's last matrix.
"""

from collections.abc import Iterator

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

from render_bridge.fixer.architecture import NORM_EPSILON, Architecture
from render_bridge.fixer.published import State
from render_bridge.fixer.transformer import FLOW_TIME, PATCH

LONGEST_PERIOD = 10_000.0  # of the timestep's sinusoids
_DROPPED = r"blocks\.\d+\.(cross_attn|adaln_modulation_cross_attn)\..*\.weight"


class _Timestep:
    """The embedding of Fixer's one timestep."""

    def __init__(self, dit: State, width: int) -> None:
        angles = FLOW_TIME * LONGEST_PERIOD ** -(torch.arange(width // 2) / (width // 2))
        waves = torch.cat([angles.cos(), angles.sin()])
        hidden = functional.silu(dit.take("t_embedder.1.linear_1.weight", width, width) @ waves)
        gain = dit.take("t_embedding_norm.weight", width)
        self._shared = (dit.take("t_embedder.1.linear_2.weight", 3 * width, width) @ hidden).view(3, width)
        self._code = functional.silu(functional.rms_norm(waves, (width,), gain, NORM_EPSILON))
        self._dit, self._width, self._rank = dit, width, dit.length(r".*adaln_modulation\w*\.1\.weight")

    def modulation(self, name: str, parts: int) -> Float[Tensor, "parts width"]:
        """Shift, scale and, if there are three parts, gate."""
        down = self._dit.take(f"{name}.1.weight", self._rank, self._width)
        up = self._dit.take(f"{name}.2.weight", parts * self._width, self._rank)
        return (up @ (down @ self._code)).view(parts, self._width) + self._shared[:parts]


def fold(dit: State, sizes: Architecture) -> Iterator[tuple[str, Tensor]]:
    """A Transformer's state in float32, tensor by tensor, so that the caller can narrow each at once."""
    width, patch_width = sizes.width, sizes.latent_channels * PATCH**2
    timestep = _Timestep(dit, width)
    # The last input channel is a padding mask, all zeros.
    yield (
        "patch_in.weight",
        dit.take("x_embedder.proj.1.weight", width, patch_width + PATCH**2)[:, :patch_width],
    )
    for index in range(sizes.depth):
        for key, tensor in _block(dit, f"blocks.{index}", timestep, sizes).items():
            yield f"blocks.{index}.{key}", tensor
    shift, scale = timestep.modulation("final_layer.adaln_modulation", 2)
    yield "norm_out.weight", 1 + scale
    yield "norm_out.bias", shift
    # Patches come out pixel by pixel but go in channel by channel. Ours do the latter at both ends.
    by_pixel = dit.take("final_layer.linear.weight", patch_width, width).reshape(PATCH**2, -1, width)
    yield "patch_out.weight", by_pixel.transpose(0, 1).flatten(0, 1)
    dit.refuse_leftovers(ignore=_DROPPED)


def _block(dit: State, name: str, timestep: _Timestep, sizes: Architecture) -> dict[str, Tensor]:
    width = sizes.width
    *inputs, output = (
        dit.take(f"{name}.self_attn.{part}_proj.weight", width, width) for part in ("q", "k", "v", "output")
    )
    shift, scale, gate = timestep.modulation(f"{name}.adaln_modulation_self_attn", 3)
    mlp_shift, mlp_scale, mlp_gate = timestep.modulation(f"{name}.adaln_modulation_mlp", 3)
    return {
        "attention_norm.weight": 1 + scale,
        "attention_norm.bias": shift,
        "query_key_value.weight": torch.cat(inputs),
        "query_gain": dit.take(f"{name}.self_attn.q_norm.weight", sizes.head_width),
        "key_gain": dit.take(f"{name}.self_attn.k_norm.weight", sizes.head_width),
        "attention_out.weight": gate[:, None] * output,
        "mlp_norm.weight": 1 + mlp_scale,
        "mlp_norm.bias": mlp_shift,
        "mlp_in.weight": dit.take(f"{name}.mlp.layer1.weight", sizes.mlp_width, width),
        "mlp_out.weight": mlp_gate[:, None] * dit.take(f"{name}.mlp.layer2.weight", width, sizes.mlp_width),
    }
