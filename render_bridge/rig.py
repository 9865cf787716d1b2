"""The eight cameras of a scene, in the order of `CAMERA_NAMES`."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float
from scipy.spatial.transform import Rotation

from render_bridge.raster.views import Poses

AXLE_HEIGHT_M = 0.3  # of the ego's origin above the road
_INTRINSICS = ((1545.0, 0, 960), (0, 1545, 560), (0, 0, 1))
# The calibration of one nuPlan car: position, and quaternion (w, x, y, z).
_MOUNTS = (
    (1.65899, -0.00869, 1.51035, 0.48689, -0.51122, 0.50942, -0.49202),
    (1.66386, 0.17384, 1.51295, 0.66298, -0.68696, 0.20710, -0.21366),
    (1.72218, -0.16469, 1.51080, 0.21144, -0.20734, 0.68230, -0.66841),
    (1.28637, 0.65285, 1.39716, 0.69410, -0.69574, -0.13681, 0.12427),
    (1.26764, -0.64706, 1.39652, 0.13425, -0.13579, -0.70218, 0.68592),
    (-0.48609, 0.54334, 1.38141, 0.63197, -0.64537, -0.30586, 0.30093),
    (-0.53277, -0.56751, 1.37286, 0.29626, -0.31622, -0.63942, 0.63512),
    (-0.53487, 0.02905, 1.46546, 0.49613, -0.50135, -0.49963, 0.50286),
)


@dataclass(frozen=True, eq=False)
class Rig:
    """Ticks beyond the last row of a table keep that row."""

    intrinsics: Float[np.ndarray, "8 3 3"]  # at 1920 x 1080
    camera_to_ego: Float[np.ndarray, "rows 8 4 4"]
    exposure: Float[np.ndarray, "rows 8 3 4"]  # colour j becomes the sum of colour i * M[i, j], plus M[j, 3]

    @classmethod
    def nominal(cls) -> "Rig":
        """A real calibration, without colour correction."""
        mounts = np.array(_MOUNTS)
        camera_to_ego = rigid(mounts[:, :3], mounts[:, 3:])
        return cls(np.tile(_INTRINSICS, (8, 1, 1)), camera_to_ego[None], np.tile(np.eye(3, 4), (1, 8, 1, 1)))


def rigid(positions: Float[np.ndarray, "count 3"], quats: Float[np.ndarray, "count 4"]) -> Poses:
    """Matrices from positions and quaternions (w, x, y, z) of any length but zero."""
    poses = np.tile(np.eye(4), (len(positions), 1, 1))
    poses[:, :3, :3], poses[:, :3, 3] = Rotation.from_quat(np.roll(quats, -1, axis=1)).as_matrix(), positions
    return poses
