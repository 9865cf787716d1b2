"""Convert the release's checkpoints of LTF and DiffusionDrive. No real one has been read yet."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from odyssey_jax.errors import InputError
from planners.transfuser.config import PUBLISHED, Config
from planners.transfuser.planner import KINDS, TransFuser
from planners.transfuser.torch_file import read_state_dict

PREFIX = re.compile(r"^(agent\.)?_transfuser_model\.")  # of Lightning's module, and of the agent in it
COUNTER = ".num_batches_tracked"  # of a batch norm. It is no weight
_THIRDS = "query", "key", "value"  # of PyTorch's packed projection

# From our names to the release's. Each rule sees what those before it have made of a name.
_BACKBONE = {
    r"latent$": "lidar_latent",
    r"\.(image|ground)\.stages\.(\d)": lambda match: f".{match[1]}.layer{int(match[2]) + 1}",
    r"\.image\.": ".image_encoder.",
    r"\.ground\.": ".lidar_encoder.",
    r"\.first\.conv": ".conv1",
    r"\.first\.norm": ".bn1",
    r"\.second\.conv": ".conv2",
    r"\.second\.norm": ".bn2",
    r"shortcut\.conv": "downsample.0",
    r"shortcut\.norm": "downsample.1",
    r"fusions\.(\d)\.from_ground": r"lidar_channel_to_img.\1",
    r"fusions\.(\d)\.to_ground": r"img_channel_to_lidar.\1",
    r"fusions": "transformers",
    r"places": "pos_emb",
    r"\.layers\.": ".blocks.",
    r"attention_norm": "ln1",
    r"forward_norm": "ln2",
    r"\.norm\.": ".ln_f.",
    r"attention\.out": "attn.proj",
    r"attention": "attn",
    r"forward\.linears": "mlp.linears",
    r"lateral": "c5_conv",
    r"up_first": "up_conv5",
    r"up_second": "up_conv4",
}
_ROUTE_ENCODER = {
    r"\.point\.": ".point_mlp.",
    r"\.order$": ".seg_index_emb.weight",
    r"\.frequencies$": ".freqs.weight",
    r"pose\.norm": "pose.to_out.0",
    r"pose\.out": "pose.to_out.2",
    r"blocks\.(\d)\.first": r"mlps.\1.0",
    r"blocks\.(\d)\.norm": r"mlps.\1.1",
    r"blocks\.(\d)\.second": r"mlps.\1.3",
    r"\.pose\.": ".seg_pos_emb.",
}
_ROUTE_ATTENTION = {
    r"route\.(query|key|value|out)\.": r"route.attn.\1.",
    r"route\.no_route": "route.no_route_token",
    r"route\.expand": "route.ffn.0",
    r"route\.reduce": "route.ffn.3",
    r"route\.attention_(norm|gate)": r"route.\1_attn",
    r"route\.forward_(norm|gate)": r"route.\1_ffn",
}
_PACKED_ATTENTION = {
    r"\.(query|key|value)\.kernel": ".in_proj_weight",
    r"\.(query|key|value)\.bias": ".in_proj_bias",
    r"\.out\.": ".out_proj.",
}
_DECODER = (
    _ROUTE_ATTENTION
    | _PACKED_ATTENTION
    | {
        r"\.route\.": ".route_attn.",
        r"\.own\.": ".self_attn.",
        r"\.memory\.": ".multihead_attn.",
        r"own_norm": "norm1",
        r"memory_norm": "norm2",
        r"forward_norm": "norm3",
        r"forward\.linears\.0": "linear1",
        r"forward\.linears\.1": "linear2",
    }
)
_DENOISER = (
    _ROUTE_ATTENTION
    | _PACKED_ATTENTION
    | {
        r"anchors": "plan_anchor",
        r"embed\.linear": "plan_anchor_encoder.0",
        r"embed\.norm": "plan_anchor_encoder.2",
        r"embed_out": "plan_anchor_encoder.3",
        r"time_in": "time_mlp.1",
        r"time_out": "time_mlp.3",
        r"\.layers\.": ".diff_decoder.layers.",
        r"bev_value": "cross_bev_attention.value_proj.0",
        r"bev_shares": "cross_bev_attention.attention_weights",
        r"bev_out": "cross_bev_attention.output_proj",
        r"\.agents\.": ".cross_agent_attention.",
        r"\.ego\.": ".cross_ego_attention.",
        r"\.route\.": ".sdroute_attn.",
        r"agents_norm": "norm1",
        r"ego_norm": "norm2",
        r"forward_norm": "norm3",
        r"\.forward\.": ".ffn.",
        r"modulation": "time_modulation.scale_shift_mlp.1",
        r"score_first\.linear": "task_decoder.plan_cls_branch.0",
        r"score_first\.norm": "task_decoder.plan_cls_branch.2",
        r"score_second\.linear": "task_decoder.plan_cls_branch.3",
        r"score_second\.norm": "task_decoder.plan_cls_branch.5",
        r"score_out": "task_decoder.plan_cls_branch.6",
        r"\.plan\.": ".task_decoder.plan_reg_branch.",
    }
)
_LEAVES: Mapping = {
    r"linears\.(\d)": lambda match: str(2 * int(match[1])),  # a Sequential also counts its ReLUs
    r"\.(kernel|scale)$": ".weight",
    r"\.(mean|var)$": r".running_\1",
}
_MEMBERS: dict[str, tuple[str, Mapping]] = {
    "backbone": ("_backbone", _BACKBONE),
    "downscale": ("_bev_downscale", {}),
    "status": ("_status_encoding", {}),
    "places": ("_keyval_embedding.weight", {}),
    "queries": ("_query_embedding.weight", {}),
    "route": ("_tf_decoder.encoder", _ROUTE_ENCODER),
    "decoder": ("_tf_decoder.layers", _DECODER),
    "box": ("_agent_head._mlp_states", {}),
    "box_score": ("_agent_head._mlp_label.0", {}),
    "semantic_hidden": ("_bev_semantic_head.0", {}),
    "semantic_out": ("_bev_semantic_head.2", {}),
    "plan": ("_trajectory_head._mlp", {}),
    "denoiser": ("_trajectory_head", _DENOISER),
    "bev": ("bev_proj", {r"\.linear\.": ".0.", r"\.norm\.": ".2."}),
}


def from_checkpoint(path: str | os.PathLike, config: Config = PUBLISHED) -> TransFuser:
    """The planner in one of the release's `.ckpt` files. Its keys tell which of the four it is.

    Every weight must be in the file and fit, and every key of the file must be used. PyTorch is not needed.
    """
    try:
        return from_state_dict(read_state_dict(Path(path)), config)
    except InputError as error:
        raise InputError(f"cannot read the checkpoint {path}: {error}") from error


def from_state_dict(state: Mapping[str, np.ndarray], config: Config = PUBLISHED) -> TransFuser:
    """The same, from the arrays."""
    state = {PREFIX.sub("", key): array for key, array in state.items() if not key.endswith(COUNTER)}
    if "_backbone.lidar_latent" not in state:
        raise InputError("it has no `_backbone.lidar_latent`, so it is no camera-only LTF or DiffusionDrive")
    if config.lifted:
        raise InputError("the release has no network with the lifted backbone")
    kind = "diffusion-drive" if "_trajectory_head.plan_anchor" in state else "ltf"
    planner = KINDS[kind if any("seg_index_emb" in key for key in state) else f"{kind}-command"]
    leaves, tree = jax.tree.flatten_with_path(planner.blueprint(config)[1:])
    names = [jax.tree_util.keystr(where[1:], simple=True, separator=".") for where, _ in leaves]
    keys = [release_key(name, planner.diffusion) for name in names]
    if missing := set(keys) - set(state):
        raise InputError(f"as {planner.kind}, it lacks {_listed(missing)}")
    if unused := set(state) - set(keys):
        raise InputError(f"{planner.kind} has no place for {_listed(unused)}")
    arrays = [
        _converted(state[key], key, name, leaf.shape)
        for key, name, (_, leaf) in zip(keys, names, leaves, strict=True)
    ]
    weights, buffers = jax.tree.unflatten(tree, arrays)
    return planner(weights, buffers, config, from_release=True)


def release_key(name: str, diffusion: bool) -> str:
    """The key that holds one of our arrays.

    >>> release_key("decoder.2.route.key.kernel", diffusion=False)
    '_tf_decoder.layers.2.route_attn.attn.in_proj_weight'
    """
    member, dot, rest = name.partition(".")
    start, rules = _MEMBERS[member]
    rest = dot + rest
    for pattern, replacement in (*rules.items(), *_LEAVES.items()):
        rest = re.sub(pattern, replacement, rest)
    return ("_sdroute_encoder" if diffusion and member == "route" else start) + rest


def _converted(array: np.ndarray, key: str, name: str, shape: tuple[int, ...]) -> jax.Array:
    """PyTorch's kernels are (outputs, inputs, rows, columns). Axes of length 1 say nothing of the order."""
    kernel, packed = name.endswith("kernel"), "in_proj_" in key
    stored = (shape[-1], shape[-2], *shape[:-2]) if kernel else shape
    wanted = (len(_THIRDS) * stored[0], *stored[1:]) if packed else stored
    if np.squeeze(array).shape != tuple(size for size in wanted if size != 1):
        raise InputError(f"{key} has the shape {array.shape}, where the network has {wanted}")
    array = np.split(array, len(_THIRDS))[_THIRDS.index(name.split(".")[-2])] if packed else array
    array = array.reshape(stored).astype(np.float32)
    if not np.isfinite(array).all():
        raise InputError(f"{key} is not finite")
    return jnp.asarray(np.moveaxis(array, (0, 1), (-1, -2)) if kernel else array)


def _listed(keys: Iterable[str]) -> str:
    first, *others = sorted(keys)
    return f"{first} and {len(others)} more" if others else first
