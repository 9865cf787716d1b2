"""The losses of the plan, of the vehicles' boxes and of the semantic map, on a batch of `odyssey dataset`.

At the published size they are the public code's, with its weights. Our maps have no walkways, so crosswalks
take that class. The small size compares plans by `motion.errors`. It mirrors half of its samples, and gives
half another speed.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, UInt8

from odyssey_jax.inputs import bev
from odyssey_jax.scene.types import ActorKind, Command
from planners.transfuser import motion
from planners.transfuser.config import POSES
from planners.transfuser.layers import Grid, Inputs
from planners.transfuser.network import BOX_RANGE_M, CLASSES, Network, Prediction

Parts = dict[str, Float[Array, ""]]

LABELS = "plan", "actors", "actors_kind", "bev_bits"  # the columns that it reads besides the `Inputs`
FIELD_OF_VIEW = np.radians(80)  # to each side. Vehicles beyond it are not asked for
MATCHING_CLASS_WEIGHT = 10.0
LTF_WEIGHTS = {"trajectory": 10.0, "agent_class": 10.0, "agent_box": 1.0, "bev_semantic": 10.0}
DIFFUSION_WEIGHTS = LTF_WEIGHTS | {"trajectory": 12 * 8.0, "mode": 12 * 10.0, "bev_semantic": 14.0}
SMALL_WEIGHTS = {
    "speed": 3.0,
    "heading": 15.0,
    "mode": 5.0,
    "agent_class": 0.1,
    "agent_box": 0.005,
    "bev_semantic": 1.0,
}


def losses(network: Network, batch: Mapping[str, Any], key: PRNGKeyArray) -> Parts:
    """The weighted parts, whose sum is the loss."""

    def of_sample(sample: dict[str, Array], key: PRNGKeyArray) -> tuple[Parts, Array]:
        mirror_key, speed_key, key = jax.random.split(key, 3)
        side = jax.random.rademacher(mirror_key, (), jnp.float32) if network.lifted else jnp.ones(())
        sample = mirrored(sample, side)
        inputs, added = Inputs._make(map(sample.get, Inputs._fields)), jnp.zeros(3 * POSES)
        if network.lifted:
            velocity, added = motion.other_speed(sample["velocity"], speed_key)
            inputs = inputs._replace(velocity=velocity)
        prediction = network(inputs, key, training=True)
        labels = semantic_labels(
            sample["bev_bits"], network.backbone.semantic_grid, prediction.semantics.shape[-1]
        )
        boxes, present = box_labels(sample["actors"], sample["actors_kind"], len(prediction.boxes))
        return {
            **plan_losses(network, prediction, sample, added),
            **box_losses(prediction, boxes, present),
            "bev_semantic": semantic_loss(prediction.semantics, jnp.where(side < 0, labels[:, ::-1], labels)),
        }, present.sum()

    parts, counts = jax.vmap(of_sample)(dict(batch), jax.random.split(key, len(batch["plan"])))
    parts["agent_box"] *= len(counts) / jnp.maximum(counts.sum(), 1)  # a mean over the batch's vehicles
    weights = (
        SMALL_WEIGHTS if network.lifted else LTF_WEIGHTS if network.denoiser is None else DIFFUSION_WEIGHTS
    )
    return {name: weights[name] * values.mean() for name, values in parts.items()}


def mirrored(sample: dict[str, Array], side: Float[Array, ""]) -> dict[str, Array]:
    """With y times `side`, in all but the map. The cameras' poses are mirrored, so their images can stay."""

    def signs(count: int, *lateral: int) -> Array:
        return jnp.where(np.isin(np.arange(count), lateral), side, 1.0)

    swapped = np.array([Command.RIGHT, Command.STRAIGHT, Command.LEFT, Command.UNKNOWN])
    changed = {
        "camera_to_ego": sample["camera_to_ego"] * signs(4, 1)[None, :, None],
        "command": jnp.where(side < 0, sample["command"][swapped], sample["command"]),
        **{name: sample[name] * signs(2, 1) for name in ("velocity", "acceleration")},
    }
    for name, lateral in {"route": (1, 3, 4), "plan": (1, 2), "actors": (1, 2, 4)}.items():
        if name in sample:
            changed[name] = sample[name] * signs(sample[name].shape[1], *lateral)[None]
    return sample | changed


def plan_losses(
    network: Network, prediction: Prediction, sample: Mapping[str, Array], added: motion.Outputs
) -> Parts:
    """Summed over the head's layers. DiffusionDrive's mode of the nearest anchor has to win, and to fit."""
    plan, nearest = sample["plan"], jnp.ones(1)
    if network.denoiser is not None:
        distance = jnp.linalg.norm(network.denoiser.anchors[...] - plan[None, :, :2], axis=-1).mean(axis=1)
        nearest = jax.nn.one_hot(jnp.argmin(distance), len(distance))
    layers = []
    for modes in prediction.modes:
        if network.lifted:
            outputs = jnp.sum(nearest[:, None] * modes.outputs, axis=0) - added
            errors = motion.errors(outputs, sample["velocity"], sample["acceleration"][0], plan)
            parts = dict(zip(("speed", "heading"), errors, strict=True))
        else:
            parts = {"trajectory": jnp.sum(nearest * jnp.abs(modes.poses - plan[None]).mean((1, 2)))}
        if network.denoiser is not None:
            parts["mode"] = optax.sigmoid_focal_loss(modes.logits, nearest, alpha=0.25).mean()
        layers.append(parts)
    return jax.tree.map(lambda *values: sum(values), *layers)


def box_labels(
    actors: Float[Array, "64 7"], kinds: Int[Array, "64"], count: int
) -> tuple[Float[Array, "count 5"], Bool[Array, " count"]]:
    """The nearest vehicles in range and in the cameras' field, hidden ones too, and which rows hold one."""
    x, y = actors[:, 0], actors[:, 1]
    wanted = (kinds == ActorKind.VEHICLE) & (jnp.maximum(jnp.abs(x), jnp.abs(y)) <= BOX_RANGE_M)
    wanted &= jnp.abs(jnp.arctan2(y, x)) <= FIELD_OF_VIEW
    rows = jnp.nonzero(wanted, size=count)[0]
    return actors[rows][:, (0, 1, 2, 5, 6)], jnp.arange(count) < wanted.sum()


def box_losses(
    prediction: Prediction, boxes: Float[Array, "agents 5"], present: Bool[Array, " agents"]
) -> Parts:
    """DETR's: each label goes to one query, by the Hungarian method, on the class and the centre."""
    errors = jnp.where(present[:, None, None], jnp.abs(boxes[:, None] - prediction.boxes[None]), 0.0)
    entropy = jax.nn.softplus(jnp.where(present[:, None], -1, 1) * prediction.box_logits[None])
    cost = lax.stop_gradient(MATCHING_CLASS_WEIGHT * entropy + errors[..., :2].sum(axis=-1))
    # The search would never end on the costs of a run that has diverged.
    labels, queries = optax.assignment.hungarian_algorithm(jnp.where(jnp.isfinite(cost), cost, 0.0))
    return {"agent_class": entropy[labels, queries].mean(), "agent_box": errors[labels, queries].sum()}


def semantic_labels(bits: UInt8[Array, "128 128"], grid: Grid, classes: int) -> Int[Array, "rows columns"]:
    """The last of the `CLASSES` that each point of a grid has, or -1 beyond the recorded map."""
    rows = np.floor((bev.AHEAD_M - grid.x) / bev.PIXEL_M).astype(int)
    columns = np.floor(bev.PIXELS / 2 - grid.y / bev.PIXEL_M).astype(int)
    found = bits[rows.clip(0)][:, columns]
    labels = jnp.zeros(found.shape, int)
    for label, name in enumerate(CLASSES[1:classes], 1):
        labels = jnp.where(found >> bev.CHANNELS.index(name) & 1, label, labels)
    return jnp.where(rows[:, None] < 0, -1, labels)


def semantic_loss(logits: Float[Array, "rows columns classes"], labels: Int[Array, "rows columns"]) -> Array:
    """The mean cross-entropy of the points that have a label."""
    by_class = jax.nn.log_softmax(jnp.moveaxis(logits, -1, 0), axis=0)
    return -jnp.sum(by_class * jax.nn.one_hot(labels, len(by_class), axis=0)) / jnp.sum(labels >= 0)
