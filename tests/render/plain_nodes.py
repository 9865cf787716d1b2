"""What the release's equations make of the nodes of the test checkpoint."""

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from scipy.special import expit

from tests.render import plain
from tests.render.checkpoint import ANCHOR, ROWS, STAMPS


def expected(node, row, *, pose=None, head=0):
    """A node's means, covariances, opacities and harmonics in the world, in float64, at its stored pose."""
    config, state = node["config"], node["state_dict"]
    state = {f"gauss_params.{key}": value for key, value in state.get("gauss_params", {}).items()} | state
    state = {
        key.removeprefix("gauss_params."): value.double().numpy()
        for key, value in state.items()
        if torch.is_tensor(value)
    }
    kind = config["type"]
    if pose is None:
        pose = (
            (state["instance_quats"][row, 0], state["instance_trans"][row, 0])
            if "instance_trans" in state
            else ([1, 0, 0, 0], 0)
        )
    if "Blended" in kind:
        shown = [
            (expected(part, row, pose=pose), float(weight))
            for part, weight in zip(config["blend_parts"], config["blend_weights"][row], strict=True)
            if weight > 0 and STAMPS[row] in part["config"]["log_timestamps"].tolist()
        ]
        total = sum(weight for _, weight in shown)
        faded = [(*part[:2], 1 - (1 - part[2]) ** (weight / total), part[3]) for part, weight in shown]
        return [np.concatenate(column) for column in zip(*faded, strict=True)]

    means, quats, scales, logits = (
        state["means"],
        _unit(state["quats"]),
        np.exp(state["scales"]),
        state["opacities"][:, 0],
    )
    harmonics, shift, own = (
        np.concatenate([state["features_dc"][:, None], state["features_rest"]], axis=1),
        0,
        slice(None),
    )
    if "Vanilla" in kind:
        quats, scales, harmonics = (
            np.tile([1, 0, 0, 0], (len(means), 1)),
            np.tile(scales, 3),
            (expit(harmonics) - 0.5) * 2 * np.pi**0.5,
        )
    if "Ground" in kind:
        means, scales = (
            means + ANCHOR,
            np.column_stack([scales[:, :2].clip(0.45, 0.55), np.full(len(means), 0.01)]),
        )
        quats = _product(state["surface_quats"], quats * [1, 0, 0, 1])
    if "Deformable" in kind:
        time = (config["log_timestamps"].tolist().index(STAMPS[row]) - config["frame_offset"]) / (
            config["num_timesteps"] - 1
        )
        warp, turn, _ = _deform(
            state, _inputs(2 * means / state["instance_size"][2], 3, time, 2, state["instance_embedding"][0])
        )
        means, quats = means + warp, quats + turn
    if "SMPL" in kind:
        skin = np.einsum("nj,jab->nab", state["lbs_weights"], state["joint_transforms"][row])
        means, turns = np.einsum("nab,nb->na", skin[:, :3, :3], means) + skin[:, :3, 3], skin[:, :3, :3]
        trace, skew = np.trace(turns, axis1=1, axis2=2), turns - turns.transpose(0, 2, 1)
        assert (trace > 0).all()
        quats = _product(np.column_stack([1 + trace, skew[:, 2, 1], skew[:, 0, 2], skew[:, 1, 0]]), quats)
        shift = np.outer(
            state["lbs_weights"].sum(axis=1),
            state["root_joint"] - plain.matrices(pose[0]) @ state["root_joint"],
        )
    if "Light" in kind:
        inputs = _inputs(
            2 * means / state["instances_size"][head],
            2,
            row / (ROWS - 1),
            1,
            state["instances_embedding"][head],
        )
        (warp, turn, growth), look = _deform(state, inputs), inputs
        for layer in 0, 2, 4:
            look = _layer(state, f"appearance_network.{layer}", np.maximum(look, 0) if layer else look)
        means, quats, scales = (
            means + 0.05 * np.tanh(warp),
            quats + 0.05 * np.tanh(turn),
            scales * np.exp(0.2 * np.tanh(growth)),
        )
        harmonics, logits = (harmonics + look[:, :-1].reshape(-1, 9, 3))[:, :4], logits + look[:, -1]
        pose, own = (
            (state["installation_quats"][head], state["installation_trans"][head]),
            state["points_ids"][:, 0] == head,
        )
    harmonics, spreads = (
        np.pad(harmonics, [(0, 0), (0, 16 - harmonics.shape[1]), (0, 0)]),
        plain.covariances(quats, scales),
    )
    if "Mirrored" in kind:
        mirror, odd = (
            np.diag([1.0, -1, 1]),
            np.array([-1 if order < 0 else 1 for n in range(4) for order in range(-n, n + 1)]),
        )
        means, spreads = np.vstack([means, means @ mirror]), np.vstack([spreads, mirror @ spreads @ mirror])
        logits, harmonics = np.tile(logits, 2), np.vstack([harmonics, harmonics * odd[:, None]])
    turn = plain.matrices(pose[0])
    return [
        values[own]
        for values in (means @ turn.T + pose[1] + shift, turn @ spreads @ turn.T, expit(logits), harmonics)
    ]


def _unit(quats):
    return quats / np.linalg.norm(quats, axis=1, keepdims=True)


def _product(first, second):
    return (
        Rotation.from_quat(first, scalar_first=True) * Rotation.from_quat(second, scalar_first=True)
    ).as_quat(scalar_first=True)


def _inputs(places, place_octaves, time, time_octaves, embedding):
    def waves(values, octaves):
        return [values, *(wave(values * 2**octave) for octave in range(octaves) for wave in (np.sin, np.cos))]

    return np.hstack(
        [
            *waves(places, place_octaves),
            *waves(np.full((len(places), 1), time), time_octaves),
            np.tile(embedding, (len(places), 1)),
        ]
    )


def _layer(state, name, values):
    return values @ state[f"{name}.weight"].T + state[f"{name}.bias"]


def _deform(state, inputs):
    values = inputs
    for layer in range(4):
        values = np.maximum(
            _layer(
                state, f"deform_network.linear.{layer}", np.hstack([inputs, values]) if layer == 3 else values
            ),
            0,
        )
    return [
        _layer(state, f"deform_network.gaussian_{name}", values) for name in ("warp", "rotation", "scaling")
    ]
