"""`odyssey reconstruct`."""

import re
import shlex
from pathlib import Path
from typing import Annotated, Any

import tyro

from odyssey_jax.errors import InputError
from render_bridge.command import Flag


def run(
    log: tyro.conf.Positional[Path],
    *,
    out: Path,
    scale: float = 1.0,
    frames: Annotated[str, tyro.conf.arg(metavar="START:STOP")] = ":",
    cameras: str | None = None,
    hold_out: int | None = None,
    minutes: float | None = None,
    steps: int | None = None,
    sensors: Path | None = None,
    maps: Path | None = None,
    overwrite: Flag = False,
) -> int:
    """Turn a log of cameras and LiDAR into Gaussians and a scene that can be driven in.

    Args:
        log: A plain folder, a drive of KITTI raw, a nuPlan database, or a log of py123d.
        out: The folder to write. The same command resumes a fit that was cut short.
        scale: Of the photographs.
        frames: By their numbers, such as 32:72. The second is left out.
        cameras: Names separated by commas. The default is all of them.
        hold_out: N. Frames whose number is N // 2 modulo N are not trained on, but drawn and scored.
        minutes: Of wall time, to which the schedule is fitted.
        steps: In place of --minutes. The default is 17.5 for each image, and 20,000 at least.
        sensors: For nuPlan, the folder that has the logs' sensor files, if it is not in its usual place.
        maps: Likewise, the folder of nuPlan's maps.
        overwrite: Begin anew, in place of whatever reconstruction the folder holds.
    """
    part = part_of_log(frames, cameras)
    from render_bridge import reconstruct_log  # first, since it names an extra that is missing

    # isort: split
    from render_bridge.logs import read_log

    made = reconstruct_log(
        read_log(log, sensors=sensors, maps=maps),
        out,
        scale=scale,
        hold_out=hold_out,
        minutes=minutes,
        steps=steps,
        overwrite=overwrite,
        **part,
    )
    print(f"{made.gaussians} has had {made.steps:,} steps, in {made.seconds:,.0f} s. Look at {made.page}")
    if len(made.quality):
        psnr, ssim, lpips = made.quality[["psnr", "ssim", "lpips"]].mean()
        print(f"{len(made.quality)} held-out images: PSNR {psnr:.2f}, SSIM {ssim:.3f}, LPIPS {lpips:.3f}")
    if made.scene is not None:
        folder = shlex.quote(str(made.folder))
        print(f"Drive in it: odyssey eval {folder} --gaussians {folder} --planner camera")
    return 0


def part_of_log(frames: str, cameras: str | None) -> dict[str, Any]:
    """The keywords of `SensorLog.select`, from --frames and --cameras."""
    if not (match := re.fullmatch(r"([0-9]*):([0-9]*)", frames.strip())):
        raise InputError(f"--frames is START:STOP, such as 32:72, not {frames!r}")
    return {
        "frames": slice(*(int(part) if part else None for part in match.groups())),
        "cameras": names(cameras),
    }


def names(listed: str | None) -> list[str] | None:
    """
    >>> names("left, right,left")
    ['left', 'right']
    """
    return None if listed is None else list(dict.fromkeys(map(str.strip, listed.split(","))))
