"""Small files in the layout of Fixer's published weights, with a plain tokenizer to trace into them."""

import io
import warnings
from collections import OrderedDict

import torch
from torch import nn
from torch.nn import functional

from render_bridge.fixer.architecture import Architecture, Level

SIZES = Architecture(
    stem_width=32,
    encoder=(Level(64, 1, resamples=True), Level(32, 2)),
    decoder=(Level(32, 2), Level(64, 1, resamples=True)),
    width=128,
    mlp_width=512,
    depth=2,
)
TEXT_WIDTH, RANK = 24, 8


def dit_state(seed=0):
    """The DiT's tensors under their Cosmos names."""
    width, head = SIZES.width, SIZES.head_width
    shapes = {
        "x_embedder.proj.1": (width, 68),
        "t_embedder.1.linear_1": (width, width),
        "t_embedder.1.linear_2": (3 * width, width),
        "t_embedding_norm": (width,),
        "final_layer.adaln_modulation.1": (RANK, width),
        "final_layer.adaln_modulation.2": (2 * width, RANK),
        "final_layer.linear": (64, width),
    }
    for block in (f"blocks.{index}" for index in range(SIZES.depth)):
        for attention, context in (("self_attn", width), ("cross_attn", TEXT_WIDTH)):
            for part, inputs in (("q", width), ("k", context), ("v", context), ("output", width)):
                shapes[f"{block}.{attention}.{part}_proj"] = (width, inputs)
            shapes[f"{block}.{attention}.q_norm"] = shapes[f"{block}.{attention}.k_norm"] = (head,)
        for layer in ("self_attn", "cross_attn", "mlp"):
            shapes[f"{block}.adaln_modulation_{layer}.1"] = (RANK, width)
            shapes[f"{block}.adaln_modulation_{layer}.2"] = (3 * width, RANK)
        shapes[f"{block}.mlp.layer1"] = (SIZES.mlp_width, width)
        shapes[f"{block}.mlp.layer2"] = (width, SIZES.mlp_width)
    generator = torch.Generator().manual_seed(seed)
    noise = {f"{key}.weight": torch.randn(shape, generator=generator) for key, shape in shapes.items()}
    return {key: x * x.shape[1] ** -0.5 if x.ndim == 2 else 1 + 0.3 * x for key, x in noise.items()}


def haar(x):
    a, b, c, d = (x[:, :, row::2, column::2] for row in (0, 1) for column in (0, 1))
    return torch.cat([a + b + c + d, a + b - c - d, a - b + c - d, a - b - c + d], dim=1) / 4


def inverse_haar(x):
    p, q, r, s = x.chunk(4, dim=1)
    corners = torch.stack([p + q + r + s, p + q - r - s, p - q + r - s, p - q - r + s], dim=2)
    return functional.pixel_shuffle(corners.flatten(1, 2), 2)


class Layer(nn.Module):
    """A function of its own named children and one input."""

    def __init__(self, function, **children):
        super().__init__()
        self.function = function
        for name, child in children.items():
            self.add_module(name, child)

    def forward(self, x):
        return self.function(self, x)


def _chain(**layers):
    return nn.Sequential(OrderedDict(layers))


def _norm(width):
    norm = nn.GroupNorm(32, width, eps=1e-6)
    nn.init.normal_(norm.weight, 1, 0.2)
    nn.init.normal_(norm.bias, 0, 0.2)
    return norm


def _conv(before, after, side=3):
    return nn.Conv2d(before, after, side, padding="same" if side == 1 else 1)


def _residual(before, after):
    def function(m, x):
        inner = m.conv2(functional.silu(m.norm2(m.conv1(functional.silu(m.norm1(x))))))
        return inner + (x if before == after else m.nin_shortcut(x))

    shortcut = {} if before == after else {"nin_shortcut": _conv(before, after, 1)}
    first, second = _conv(before, after), _conv(after, after)
    return Layer(function, norm1=_norm(before), conv1=first, norm2=_norm(after), conv2=second, **shortcut)


def _middle(width):
    def attend(m, x):
        heads = [layer(m.norm(x)).flatten(2).transpose(1, 2)[:, None] for layer in (m.q, m.k, m.v)]
        mixed = functional.scaled_dot_product_attention(*heads)[:, 0]
        return x + m.proj_out(mixed.transpose(1, 2).reshape(x.shape))

    convs = {name: _conv(width, width, 1) for name in ("q", "k", "v", "proj_out")}
    for name in ("q", "k", "proj_out"):
        nn.init.normal_(convs[name].weight, 0, width**-0.5)  # so that attention is far from an average
    attention = Layer(attend, norm=_norm(width), **convs)
    return _chain(block_1=_residual(width, width), attn_1=attention, block_2=_residual(width, width))


def tokenizer(*, seed=0, padding=(0, 1, 0, 1)):
    """The encoder and the decoder for SIZES, layer by layer. Neither normalises the latent."""
    torch.manual_seed(seed)
    halve = Layer(lambda m, x: m.conv(functional.pad(x, padding)), conv=nn.Conv2d(64, 64, 3, stride=2))
    double = Layer(lambda m, x: m.conv(x.repeat_interleave(2, 2).repeat_interleave(2, 3)), conv=_conv(64, 64))
    encoder = _chain(
        patcher=Layer(lambda _, x: haar(haar(x))),
        conv_in=_conv(48, 32),
        down=nn.Sequential(
            _chain(block=nn.Sequential(_residual(32, 64)), downsample=halve),
            _chain(block=nn.Sequential(_residual(64, 32), _residual(32, 32))),
        ),
        mid=_middle(32),
        norm_out=_norm(32),
        silu=nn.SiLU(),
        conv_out=_conv(32, 16),
    )
    up = {
        "1": _chain(block=nn.Sequential(_residual(64, 64)), upsample=double),
        "0": _chain(block=nn.Sequential(_residual(64, 32), _residual(32, 32))),
    }
    decoder = _chain(
        conv_in=_conv(16, 64),
        mid=_middle(64),
        up=_chain(**up),
        norm_out=_norm(32),
        silu=nn.SiLU(),
        conv_out=_conv(32, 48),
        unpatcher=Layer(lambda _, x: inverse_haar(inverse_haar(x))),
    )
    with_posterior = Layer(lambda _, x: (x, (x, x)))
    return (
        _chain(encoder=encoder, quant_conv=_conv(16, 16, 1), distribution=with_posterior).bfloat16(),
        _chain(post_quant_conv=_conv(16, 16, 1), decoder=decoder).bfloat16(),
    )


def script_bytes(module, example=None):
    """A saved trace, or without an example a saved script."""
    stream = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        if example is None:
            torch.jit.save(torch.jit.script(module), stream)
        else:
            torch.jit.save(torch.jit.trace(module, example.bfloat16(), check_trace=False), stream)
    return stream.getvalue()


def tokenizer_content(**options):
    """As `tokenizer_fast.pth`, whose weights are not the checkpoint's: the tokenizer was trained on."""
    encoder, decoder = tokenizer(seed=1, **options)
    return {
        "encoder": script_bytes(encoder, torch.zeros(1, 3, 16, 16)),
        "decoder": script_bytes(decoder, torch.zeros(1, 16, 2, 2)),
        "mean_std": (torch.linspace(-0.5, 0.5, 16).bfloat16(), torch.linspace(0.2, 0.6, 16).bfloat16()),
    }


def checkpoint_content():
    """As a `.pkl`, with the wrappers, counters and second tokenizer that training leaves in it."""
    vae = dict(nn.ModuleDict(zip(("encoder", "decoder"), tokenizer(), strict=True)).state_dict())
    unet = {
        "dit." + key.replace("blocks.1.", "blocks.1._checkpoint_wrapped_module."): tensor
        for key, tensor in dit_state().items()
    }
    unet |= {f"tokenizer.{key}": torch.zeros_like(tensor) for key, tensor in vae.items()}
    unet |= {
        "dit.pos_embedder.seq": torch.arange(128.0),
        "dit.accum_iteration": torch.tensor(11001),
        "dit.t_embedding_norm._extra_state": None,
        "dit.blocks.0.self_attn.q_norm._extra_state": torch.zeros(0, dtype=torch.uint8),
    }
    return {"state_dict_unet": unet, "state_dict_vae": vae, "net_disc": {}, "optimizer": {"state": {}}}
