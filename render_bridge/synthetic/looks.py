"""How a schematic scene looks: its light, its weather, its colours and the noise of its cameras.

A look changes nothing that a planner must obey. Lines stay lighter than the road, and lamps stay as bright.
"""

import functools
import hashlib
import math
import zlib
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float, UInt8
from torch import Tensor

from odyssey_jax.scene.types import Scene
from render_bridge.gaussians import SH_DC, Gaussians, plain_harmonics
from render_bridge.raster.views import Haze

Colour = tuple[float, float, float]

# By the sun's elevation [degrees] under a clear sky: the light, the horizon and the zenith. Dusk is as
# bright as a camera's exposure would make it.
_ELEVATIONS = (-6, 2, 12, 35)
_DAYLIGHT = (
    ((0.36, 0.39, 0.5), (0.3, 0.3, 0.42), (0.06, 0.09, 0.22)),
    ((0.74, 0.6, 0.54), (0.9, 0.68, 0.52), (0.28, 0.36, 0.6)),
    ((1.0, 0.9, 0.78), (0.9, 0.84, 0.78), (0.36, 0.52, 0.8)),
    ((1.05, 1.05, 1.03), (0.8, 0.86, 0.92), (0.32, 0.54, 0.88)),
)
_WALLS = (
    (0.78, 0.7, 0.58),
    (0.62, 0.64, 0.68),
    (0.62, 0.46, 0.4),
    (0.86, 0.85, 0.8),
    (0.5, 0.32, 0.26),
    (0.4, 0.42, 0.45),
    (0.8, 0.74, 0.5),
    (0.52, 0.6, 0.56),
)
_NOISE_SHIFTS = 2**20  # an image's noise begins at one of so many places in one long draw


class Look(NamedTuple):
    """The defaults are the plain look."""

    seed: int = 0  # of the houses' styles, the patches and the noise
    asphalt: Colour = (0.27, 0.27, 0.29)
    paint: Colour = (0.95, 0.95, 0.92)
    wear: float = 0.0  # the share of the paint that is gone where most is
    kerb: Colour = (0.68, 0.68, 0.66)
    pavement: Colour = (0.55, 0.53, 0.5)
    grass: Colour = (0.33, 0.43, 0.24)
    leaves: Colour = (0.22, 0.34, 0.18)
    walls: tuple[Colour, ...] = _WALLS[:3]
    light: Colour = (1.0, 1.0, 1.0)  # a factor on every colour but the signals'
    sunshine: float = 0.0  # the share by which a wall that faces the sun is brighter
    sun_heading: float = 0.0  # [rad]
    horizon: Colour = (0.8, 0.86, 0.92)
    zenith: Colour = (0.36, 0.56, 0.86)
    clouds: float = 0.0  # their opacity
    haze: Haze | None = None
    noise: float = 0.0  # its standard deviation, of 255

    def lit(self, colours: Any) -> Float[np.ndarray, "*batch 3"]:
        """Colours in this light."""
        return np.multiply(colours, self.light)

    def lit_model(self, model: Gaussians) -> Gaussians:
        """A model of plain colours in this light."""
        colours = self.lit(SH_DC * model.harmonics[:, 0].double().numpy() + 0.5)
        return replace(model, harmonics=plain_harmonics(torch.from_numpy(colours)))


PLAIN = Look()


def varied_look(seed: int, scene: Scene) -> Look:
    """The look of a scene. Only its route counts, so variants with other actors or starts look alike."""
    route = hashlib.sha256(np.ascontiguousarray(scene.route.xy, "<f8").data).hexdigest()
    rng = np.random.default_rng(list(f"{seed} {route}".encode()))

    def shade(colour: Any, low: float, high: float, tint: float) -> Colour:
        return _colour(np.multiply(colour, rng.uniform(low, high) * rng.uniform(1 - tint, 1 + tint, 3)))

    elevation, overcast = -6 + 60 * rng.random(), np.clip(rng.uniform(-0.6, 1.3), 0, 1)
    clear = np.apply_along_axis(lambda values: np.interp(elevation, _ELEVATIONS, values), 0, _DAYLIGHT)
    grey = np.outer(clear[0].mean() * np.array([0.88, 0.82, 0.66]), (0.98, 1, 1.03))
    light, horizon, zenith = map(_colour, (1 - overcast) * clear + overcast * grey)
    dry = rng.random()
    return Look(
        seed=int(rng.integers(2**32)),
        asphalt=shade(PLAIN.asphalt, 0.6, 1.55, 0.06),
        paint=shade(PLAIN.paint, 0.85, 1.03, 0.02),
        wear=rng.uniform(0, 0.8),
        kerb=shade(PLAIN.kerb, 0.85, 1.15, 0.03),
        pavement=shade(PLAIN.pavement, 0.85, 1.25, 0.07),
        grass=shade(np.add(PLAIN.grass, dry * np.array([0.2, 0.06, 0.06])), 0.7, 1.2, 0.08),
        leaves=shade(np.add(PLAIN.leaves, dry * np.array([0.18, 0.02, 0])), 0.7, 1.3, 0.1),
        walls=tuple(shade(wall, 0.8, 1.1, 0.06) for wall in rng.permutation(_WALLS)[: len(PLAIN.walls)]),
        light=shade(light, 0.9, 1.1, 0.03),
        sunshine=float(0.3 * (1 - overcast) * (elevation > 0)),
        sun_heading=rng.uniform(-np.pi, np.pi),
        horizon=horizon,
        zenith=zenith,
        clouds=rng.random(),
        haze=Haze(horizon, math.exp(rng.uniform(math.log(120), math.log(2000)))),
        noise=rng.uniform(0.5, 3) / max(light),  # a camera raises its gain in the dark
    )


def mottle(points: Float[np.ndarray, "*batch 2"], size: float, seed: int) -> Float[np.ndarray, "*batch"]:
    """Smooth patches of about this size, from 0 to 1."""
    rng = np.random.default_rng(seed)
    waves, phases = rng.normal(0, np.pi / size, (2, 8)), rng.uniform(0, 2 * np.pi, 8)
    return (0.4 + np.sin((points @ waves + phases).astype(np.float32)).sum(axis=-1) / 5).clip(0, 1)


def with_noise(
    images: UInt8[Tensor, "views height width 3"], look: Look, shots: Iterable[tuple[int, str]]
) -> UInt8[Tensor, "views height width 3"]:
    """Gaussian noise that depends only on the look, and on the tick and the camera of each image."""
    if not look.noise:
        return images
    count = images[0].numel()
    draws = _normal_draws(count + _NOISE_SHIFTS, images.device)
    starts = [zlib.crc32(repr((look.seed, int(tick), name)).encode()) % _NOISE_SHIFTS for tick, name in shots]
    noise = torch.stack([draws[start : start + count] for start in starts]).view(images.shape)
    return noise.mul_(look.noise).add_(images).round_().clamp_(0, 255).to(torch.uint8)


@functools.lru_cache(2)
def _normal_draws(count: int, device: torch.device) -> Float[Tensor, " count"]:
    return torch.from_numpy(np.random.default_rng(0).standard_normal(count, np.float32)).to(device)


def _colour(values: Any) -> Colour:
    red, green, blue = map(float, values)
    return red, green, blue
