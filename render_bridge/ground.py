"""Height and tilt, which the planar world lacks. The ego takes them from the drive, actors from the road."""

import functools
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float
from scipy.spatial import KDTree

from odyssey_jax.geometry import polyline
from render_bridge.raster.views import Pose, Poses

MIN_SEGMENT_M = 1e-3
RIVAL_WITHIN_M, RIVAL_APART_M = 0.5, 20.0  # another pass of the drive: this much further off, this far along
WHEELS = np.array([[0.3, 0.4], [0.3, -0.4], [-0.3, 0.4], [-0.3, -0.4]])  # in lengths and widths
MAX_GRADE = np.tan(np.radians(8))
NEIGHBOURS, MAX_FALLBACK_GRADE, MAX_FALLBACK_REACH_M = 12, 0.15, 5.0  # where the grid has a hole

Planar = Float[np.ndarray, "count 3"]  # x, y and heading


@dataclass(frozen=True, eq=False)
class Surface:
    """The road as a grid of planes. Node (j, i) lies at `origin` + (i + 0.5, j + 0.5) cells."""

    origin: Float[np.ndarray, "2"]
    cell_m: float
    planes: Float[np.ndarray, "rows columns 3"]  # height, and slopes along x and y; NaN where unknown

    def height(self, points: polyline.Points) -> Float[np.ndarray, " points"]:
        """The four nearest planes, blended. If one is unknown, the nearest known ones stand in."""
        place = (points - self.origin) / self.cell_m - 0.5
        nodes = np.floor(place).astype(int)[:, None] + [[0, 0], [1, 0], [0, 1], [1, 1]]
        inside = nodes.clip(0, np.array(self.planes.shape[1::-1]) - 1)
        planes, offset = self.planes[inside[..., 1], inside[..., 0]], place[:, None] - nodes
        heights = planes[..., 0] + (planes[..., 1:] * offset).sum(axis=2) * self.cell_m
        blended = (heights * (1 - np.abs(offset)).prod(axis=2)).sum(axis=1)
        if (unknown := np.isnan(blended) | (nodes != inside).any(axis=(1, 2))).any():
            blended[unknown] = self._from_neighbours(points[unknown])
        return blended

    @functools.cached_property
    def _known(self) -> tuple[KDTree, Float[np.ndarray, "known 3"]]:
        rows, columns = np.nonzero(np.isfinite(self.planes).all(axis=2))
        nodes = self.origin + (np.column_stack([columns, rows]) + 0.5) * self.cell_m
        return KDTree(nodes), self.planes[rows, columns]

    def _from_neighbours(self, points: polyline.Points) -> Float[np.ndarray, " points"]:
        tree, planes = self._known
        distance, node = tree.query(points, NEIGHBOURS + 1)
        reach, distance, node = distance[:, -1:], distance[:, :-1].clip(1e-6), node[:, :-1]
        weights = ((reach - distance) / (reach * distance)) ** 2 + 1e-30
        offset = _limited(points[:, None] - tree.data[node], MAX_FALLBACK_REACH_M)
        heights = planes[node, 0] + (_limited(planes[node, 1:], MAX_FALLBACK_GRADE) * offset).sum(axis=2)
        return np.average(heights, axis=1, weights=weights)


def stand(surface: Surface | None, poses: Planar, sizes: Float[np.ndarray, "count 3"]) -> Poses:
    """Boxes with their four wheels on the road. Without a surface, the road is z = 0."""
    if surface is None:
        return level(poses, sizes[:, 2] / 2)
    ahead = polyline.direction(poses[:, 2])
    axes = np.stack([ahead, ahead[:, ::-1] * [-1, 1]], axis=1)
    wheels = WHEELS * sizes[:, None, :2]
    heights = surface.height((poses[:, None, :2] + wheels @ axes).reshape(-1, 2)).reshape(-1, 4)
    # The wheels lie symmetrically, so least squares gives each slope on its own.
    slopes = (heights[..., None] * wheels).sum(axis=1) / (wheels**2).sum(axis=1)
    height, grade = heights.mean(axis=1), _limited((slopes[:, None] @ axes)[:, 0], MAX_GRADE)
    return attitude(poses, height + sizes[:, 2] / 2, np.column_stack([-grade, np.ones(len(poses))]))


def lift_ego(drive: Poses, ego: Float[np.ndarray, "3"]) -> Pose:
    """The ego, as high and as tilted as the reconstructed drive was at its nearest point."""
    line = drive[:, :2, 3]
    steps, knots = np.diff(line, axis=0), polyline.arc_lengths(line)
    before, share = 0, 0.0
    if (moving := np.diff(knots) > MIN_SEGMENT_M).any():
        (arc,), (distance,) = polyline.project_on_segments(line, ego[None, :2])
        nearest = np.where(moving, distance, np.inf).argmin()
        rivals = (distance <= distance[nearest] + RIVAL_WITHIN_M) & (abs(arc - arc[nearest]) > RIVAL_APART_M)
        candidates = np.append(nearest, np.flatnonzero(moving & rivals))
        lengths = np.diff(knots)[candidates]
        best = np.argmax(steps[candidates] @ polyline.direction(ego[2]) / lengths)
        before = candidates[best]
        share = (arc[before] - knots[before]) / lengths[best]
    pose = (1 - share) * drive[before] + share * drive[min(before + 1, len(drive) - 1)]
    return attitude(ego[None], pose[None, 2, 3], pose[None, :3, 2])[0]


def level(poses: Planar, heights: Float[np.ndarray, " count"] | float) -> Poses:
    """`attitude` without tilt, in a tenth of its time."""
    matrices, cos, sin = np.zeros((len(poses), 4, 4)), np.cos(poses[:, 2]), np.sin(poses[:, 2])
    matrices[:, 0, 0], matrices[:, 0, 1], matrices[:, 1, 0], matrices[:, 1, 1] = cos, -sin, sin, cos
    matrices[:, :2, 3], matrices[:, 2, 3], matrices[:, 2, 2], matrices[:, 3, 3] = poses[:, :2], heights, 1, 1
    return matrices


def attitude(
    poses: Planar, heights: Float[np.ndarray, " count"], normals: Float[np.ndarray, "count 3"]
) -> Poses:
    """Bodies whose z axes are the normals, and whose x axes are as near their headings as can be."""
    up = normals / np.linalg.norm(normals, axis=1, keepdims=True)
    left = np.cross(up, np.column_stack([polyline.direction(poses[:, 2]), np.zeros(len(poses))]))
    left /= np.linalg.norm(left, axis=1, keepdims=True)
    matrices = np.tile(np.eye(4), (len(poses), 1, 1))
    matrices[:, :3] = np.stack(
        [np.cross(left, up), left, up, np.column_stack([poses[:, :2], heights])], axis=2
    )
    return matrices


def _limited(vectors: Float[np.ndarray, "*batch 2"], length: float) -> Float[np.ndarray, "*batch 2"]:
    return vectors * length / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(length)
