"""Splatting in float64, without tiles or culling: every Gaussian meets every pixel."""

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from scipy.special import sph_harm_y

from render_bridge.gaussians import Gaussians


def matrices(quats):
    return Rotation.from_quat(np.asarray(quats, float), scalar_first=True).as_matrix()


def covariances(quats, scales):
    axes = matrices(quats) * np.asarray(scales, float)[:, None]
    return axes @ axes.transpose(0, 2, 1)


def colours(harmonics, directions):
    """From the definition of the real spherical harmonics."""
    x, y, z = (directions / np.linalg.norm(directions, axis=1, keepdims=True)).T
    basis = []
    for degree in range(round(harmonics.shape[1] ** 0.5)):
        for order in range(-degree, degree + 1):
            value = sph_harm_y(degree, abs(order), np.arccos(z), np.arctan2(y, x))
            basis.append(value.real if order == 0 else 2**0.5 * (value.imag if order < 0 else value.real))
    return (np.einsum("kn,nkc->nc", np.array(basis), harmonics) + 0.5).clip(0, 1)


def in_world(parts):
    """The means, covariances, opacities and harmonics of degree 3 of some parts."""
    found = []
    for gaussians, ranges, poses in parts:
        for (start, stop), pose in zip(ranges, np.broadcast_to(poses, (len(ranges), 4, 4)), strict=True):
            means, quats, scales, opacities, harmonics = (
                values[start:stop].double().numpy(force=True) for values in vars(gaussians).values()
            )
            turn, harmonics = pose[:3, :3], np.pad(harmonics, [(0, 0), (0, 16 - harmonics.shape[1]), (0, 0)])
            found.append(
                (
                    means @ turn.T + pose[:3, 3],
                    turn @ covariances(quats, scales) @ turn.T,
                    opacities,
                    harmonics,
                )
            )
    return [np.concatenate(column) for column in zip(*found, strict=True)]


def splat(means, spreads, opacities, harmonics, camera_to_world, intrinsics, width, height):
    (fx, _, cx), (_, fy, cy), _ = intrinsics
    turn, rays = camera_to_world[:3, :3], means - camera_to_world[:3, 3]
    tints, points = colours(harmonics, rays), rays @ turn
    pixels = np.stack(np.meshgrid(np.arange(width), np.arange(height)), axis=-1) + 0.5
    image, light, stopped = np.zeros((height, width, 3)), np.ones((height, width)), False
    for index in np.argsort(points[:, 2], kind="stable"):
        x, y, z = points[index]
        if z < 0.1:
            continue
        u = np.clip(x / z, -(cx + 0.15 * width) / fx, (1.15 * width - cx) / fx)
        v = np.clip(y / z, -(cy + 0.15 * height) / fy, (1.15 * height - cy) / fy)
        jacobian = np.array([[fx, 0, -fx * u], [0, fy, -fy * v]]) / z @ turn.T
        conic = np.linalg.inv(jacobian @ spreads[index] @ jacobian.T + 0.3 * np.eye(2))
        offset = pixels - np.array([[[fx * x / z + cx, fy * y / z + cy]]])
        alpha = np.minimum(0.999, opacities[index] * np.exp(-(offset @ conic * offset).sum(-1) / 2))
        alpha[alpha < 1 / 255] = 0
        stopped |= light * (1 - alpha) <= 1e-4
        alpha[stopped] = 0
        image += (alpha * light)[..., None] * tints[index]
        light *= 1 - alpha
    return np.dstack([image, 1 - light])


def cloud(count, *, seed=0, reach_m=12.0, scale_m=0.25, coefficients=16):
    """Random Gaussians all around the origin: flat and long ones, faint and opaque ones."""
    rng = np.random.default_rng(seed)
    values = (
        rng.uniform(-reach_m, reach_m, (count, 3)) * [1, 1, 0.25],
        Rotation.random(count, rng).as_quat(),
        scale_m * np.exp(rng.normal(0, 0.8, (count, 3))),
        rng.uniform(-0.1, 1.3, count).clip(0, 1),
        rng.normal(0, 0.5, (count, coefficients, 3)),
    )
    return Gaussians(*map(torch.from_numpy, values))
