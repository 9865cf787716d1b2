"""Which frames are trained on, which are the test, and which cameras a fit is denied."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool

from odyssey_jax.errors import InputError
from render_bridge.fixer.pairs.gap import Drive
from render_bridge.fixer.pairs.index import ASIDE, CROSS_REFERENCE, CYCLE, HELD_OUT, UNDER_TRAINED
from render_bridge.logs import Photo, SensorLog, log_drive
from render_bridge.reconstruct.settings import Settings

HOLD_OUT = Settings(hold_out=4)  # of the test's frames, as in the paper's appendix E.1
UNSEEN_YAW_DEG = 140.0  # roughly where the paper's CAM_L2 and CAM_R2 look, to either side
YAW_STEP_DEG = 15.0  # cameras that differ by less count as looking the same way


@dataclass(frozen=True, kw_only=True)
class Choices:
    """What a user chooses about pairs. `make_pairs` describes each."""

    scale: float
    steps: int | None
    frame_share: float
    test_share: float
    test_logs: tuple[str, ...]
    gap_m: float
    unseen: tuple[str, ...] | None
    seed: int

    def __post_init__(self) -> None:
        Settings(scale=self.scale, steps=self.steps, seed=self.seed)
        if not 0 < self.frame_share <= 1:
            raise InputError(f"the share of the frames is over 0 and at most 1, not {self.frame_share}")
        if not 0 <= self.test_share < 1:
            raise InputError(f"the test's share is 0 or more and under 1, not {self.test_share}")
        if not 0 <= self.gap_m < np.inf:
            raise InputError(f"the gap is 0 m or more, not {self.gap_m}")


class Plan(NamedTuple):
    """The work on one log."""

    log: SensorLog
    drive: Drive
    unseen: tuple[str, ...]  # the cameras of its cross-reference pairs
    photos: dict[str, list[Photo]]  # by the kind of pair

    @property
    def test(self) -> set[int]:
        """The frames of its test stretch."""
        return self.drive.test_frames


def plans(logs: Sequence[SensorLog], choices: Choices) -> list[Plan]:
    """No training frame lies within the gap of a test frame, also where a drive passes a place twice."""
    names = [log.name for log in logs]
    for name in (name for name in names if [one.casefold() for one in names].count(name.casefold()) > 1):
        raise InputError(f"two logs are named {name!r}: give each once, or rename one")
    for name in (name for name in choices.test_logs if name not in names):
        raise InputError(f"the test log {name!r} is none of the logs: {', '.join(names)}")
    drives = [Drive(log.name, log.frames, log.lidar_to_world[:, :2, 3], _test(log, choices)) for log in logs]
    made = [
        _plan(log, drive, drive.clear_of(drives, choices.gap_m), choices)
        for log, drive in zip(logs, drives, strict=True)
    ]
    if not any(plan.photos[CYCLE] for plan in made):
        raise InputError(
            f"every image is of the test, or within {choices.gap_m:g} m of it, so none is left to train on: "
            "give more road, or a smaller test or gap"
        )
    return made


def unseen_cameras(log: SensorLog) -> tuple[str, ...]:
    """A third of the cameras, from one to two, that look most nearly as the paper's two do.

    Of two that look the same way, it is the one with fewer images. A single camera gives none.
    """
    rig, left = log_drive(log).rig, list(log.cameras)
    ahead = rig.camera_to_ego[0, :, :3, 2]
    yaws = dict(zip(rig.names, np.degrees(np.arctan2(ahead[:, 1], ahead[:, 0])), strict=True))
    counts = {name: sum(photo.camera == name for photo in log.photos) for name in left}
    for side in (1, -1)[: 0 if len(left) == 1 else max(len(left) // 3, 1)]:
        off = {name: abs((yaws[name] - side * UNSEEN_YAW_DEG + 180) % 360 - 180) for name in left}
        nearest = [name for name in left if off[name] < min(off.values()) + YAW_STEP_DEG]
        left.remove(min(reversed(nearest), key=counts.__getitem__))
    return tuple(name for name in log.cameras if name not in left)


def _test(log: SensorLog, choices: Choices) -> Bool[np.ndarray, " frames"]:
    """A whole log, or the end of its drive by distance."""
    if choices.test_logs or not choices.test_share:
        return np.full(len(log.frames), log.name in choices.test_logs)
    driven_m = np.r_[0, np.linalg.norm(np.diff(log.lidar_to_world[:, :2, 3], axis=0), axis=1).cumsum()]
    return driven_m >= (1 - choices.test_share) * driven_m[-1]


def _plan(log: SensorLog, drive: Drive, train: set[int], choices: Choices) -> Plan:
    unseen = unseen_cameras(log) if choices.unseen is None else choices.unseen
    log.select(cameras=unseen)  # which refuses a name that the log lacks
    if len(unseen) == len(log.cameras):
        raise InputError(f"every camera of {log.name} is unseen: a fit needs one")
    random = np.random.default_rng(choices.seed)

    def some(frames: set[int], photos: Sequence[Photo] = log.photos) -> list[Photo]:
        shown = sorted(frames.intersection(photo.frame for photo in photos))
        chosen = set(random.permutation(shown)[: int(np.ceil(choices.frame_share * len(shown)))].tolist())
        return [photo for photo in photos if photo.frame in chosen]

    trained, test = some(train), drive.test_frames
    # Only frames with a photograph count, or a camera that takes every other frame might have none held out.
    tested = sorted(test.intersection(photo.frame for photo in log.photos))
    held_out = {frame for at, frame in enumerate(tested) if HOLD_OUT.holds_out(tested[0] + at)}
    photos = {
        UNDER_TRAINED: trained,
        CYCLE: trained,
        CROSS_REFERENCE: some(train, [photo for photo in log.photos if photo.camera in unseen]),
        HELD_OUT: [photo for photo in log.photos if photo.frame in held_out],
        ASIDE: some(test),
    }
    return Plan(log, drive, unseen, photos)
