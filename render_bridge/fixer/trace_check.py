"""Compare our tokenizer with the one that NVIDIA publishes, which exists only as a TorchScript trace.

A trace is a program. We load none that runs code while loading, and run none that does more than arithmetic.
"""

import io
import warnings
import zipfile
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from odyssey_jax.errors import InputError
from render_bridge.fixer.network import Network, Weights
from render_bridge.fixer.tokenizer import published_key

PROBE_SIZE = (96, 128)
# Relative root-mean-square error. The trace's bfloat16 arithmetic accounts for a few hundredths, and a layer
# in the wrong place for several tenths.
TOLERANCE = 0.1
MAX_CODE_BYTES = 16 * 2**20  # the real traces have less than a hundredth of this

_STRUCTURE = "Constant GetAttr ListConstruct ListUnpack NumToTensor TupleConstruct TupleUnpack ConstantChunk"
_ARITHMETIC = """
    Int ScalarImplicit _convolution _convolution_mode add arange bmm cat chunk clone constant_pad_nd
    contiguous conv2d conv_transpose2d convolution detach div dropout expand flatten flip floor_divide
    group_norm matmul mul neg pad permute pixel_shuffle pixel_unshuffle pow reflection_pad2d repeat
    repeat_interleave reshape rsub scaled_dot_product_attention select sigmoid silu size slice softmax split
    sqrt squeeze stack sub to transpose type_as unbind unsqueeze upsample_nearest2d view
"""
_ALLOWED = {f"prim::{name}" for name in _STRUCTURE.split()} | {
    f"aten::{name}" for name in _ARITHMETIC.split()
}
_WAY_OUT = "without --verify it is not run"


@torch.no_grad()
def check_against_trace(weights: Weights, traces: Mapping[str, Any]) -> dict[str, float]:
    """The error of each half, with the converted weights on both sides. Raises if one is too large."""
    device = "cuda" if torch.cuda.is_available() else "cpu"  # a trace may name the device that it was made on
    network = weights.network(torch.bfloat16)
    assert isinstance(network, Network)
    encoder, decoder = network.encoder.float(), network.decoder.float()
    image = _probe()
    latent = encoder(image)
    raw_latent = latent * encoder.latent_std + encoder.latent_mean  # the traces do not normalise
    errors = {}
    for half, source, ours in (("encoder", image, raw_latent), ("decoder", raw_latent, decoder(latent))):
        theirs = _run(half, _load(half, traces[half], device), weights, source.to(device, torch.bfloat16))
        errors[half] = float((theirs - ours).norm() / theirs.norm()) if theirs.shape == ours.shape else 1.0
        if not errors[half] <= TOLERANCE:
            raise InputError(
                f"our {half} differs from the published one by {errors[half]:.0%} "
                f"(the limit is {TOLERANCE:.0%}), so odyssey-jax does not implement this tokenizer"
            )
    return errors


def _probe() -> Tensor:
    """Smooth colour with some grain, so that every Haar band has something in it."""
    generator = torch.Generator().manual_seed(0)
    smooth = functional.interpolate(torch.rand(1, 3, 6, 8, generator=generator), PROBE_SIZE, mode="bilinear")
    return 1.6 * smooth + 0.4 * torch.rand(smooth.shape, generator=generator) - 1


def _load(half: str, data: bytes, device: str) -> torch.jit.ScriptModule:
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            code = [member for member in archive.infolist() if member.filename.lower().endswith(".py")]
            if sum(member.file_size for member in code) > MAX_CODE_BYTES:
                raise ValueError("it has too much code")
            if any(b"__setstate__" in archive.read(member) for member in code):
                raise ValueError("it would run code while it loads")
        with warnings.catch_warnings(action="ignore"):  # TorchScript is deprecated, but the trace is not ours
            trace = torch.jit.load(io.BytesIO(data), map_location=device)
        operators = {node.kind() for node in trace.inlined_graph.nodes()}  # a branch or loop is refused whole
        if trace._c._get_forward_hooks() or trace._c._get_forward_pre_hooks():
            raise ValueError("it has hooks")
        if foreign := sorted(name for name in operators if name.removesuffix("_") not in _ALLOWED):
            raise ValueError(f"it uses {', '.join(foreign)}")
    except (zipfile.BadZipFile, AttributeError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"the {half} is not a plain trace ({error}); {_WAY_OUT}") from error
    return trace


def _run(half: str, trace: torch.jit.ScriptModule, weights: Weights, source: Tensor) -> Tensor:
    names = {key: published_key(key) for key in weights.tensors if key.startswith(half)}
    state = {name.removeprefix(f"{half}."): weights.tensors[key] for key, name in names.items() if name}
    if odd := sorted(state.keys() ^ dict(trace.named_parameters()).keys()):
        raise InputError(f"its {half} and the checkpoint's have different layers, such as {odd[0]!r}")
    try:
        trace.load_state_dict(state, strict=False)  # the trace has buffers too
        with torch.jit.optimized_execution(False):
            result = trace.to(torch.bfloat16)(source)
    except RuntimeError as error:
        cause = str(error).strip().splitlines()[-1]
        raise InputError(
            f"the {half} does not run on {source.device} ({cause}); it may need a GPU, and {_WAY_OUT}"
        ) from error
    return (result[0] if isinstance(result, tuple) else result).float().cpu()
