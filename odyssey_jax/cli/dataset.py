"""`odyssey dataset`: record what a driver sees, with a teacher's plans as labels."""

import os
from pathlib import Path
from typing import Annotated

import tyro

from odyssey_jax.cli.options import Fixer, Gaussians, LookSeed, Schematic, parsed_shard
from odyssey_jax.errors import InputError

OFFSET_M, HEADING_RAD, SPEED = 1.2, 0.1, (0.2, 1.3)  # as in `Perturbation`, whose module loads JAX


def run(
    paths: tyro.conf.Positional[tuple[Path, ...]] = (),
    *,
    out: Path,
    teacher: str = "expert",
    driver: str | None = None,
    teacher_share: float = 0.0,
    takeover_m: float | None = None,
    drives: int = 1,
    random_starts: tyro.conf.FlagCreatePairsOff[bool] = False,
    duration_s: float | None = None,
    perturb: Annotated[float, tyro.conf.arg(metavar="SHARE")] = 0.0,
    perturb_offset_m: float = OFFSET_M,
    perturb_heading_rad: float = HEADING_RAD,
    perturb_speed: Annotated[tuple[float, float], tyro.conf.arg(metavar="LEAST GREATEST")] = SPEED,
    period_s: float = 0.5,
    thin_waits: Annotated[int, tyro.conf.arg(metavar="N")] = 1,
    inputs: str = "route,actors,bev",
    cameras: str = "CAM_L0,CAM_F0,CAM_R0",
    scale: float = 0.25,
    size: Annotated[tuple[int, int] | None, tyro.conf.arg(metavar="WIDTH HEIGHT")] = None,
    jpeg_quality: int | None = None,
    gaussians: Gaussians = None,
    fixer: Fixer = None,
    look_seed: LookSeed = None,
    schematic: Schematic = False,
    traffic: str = "nr",
    rules: str = "official",
    tag: Annotated[tuple[str, ...], tyro.conf.UseAppendAction] = (),
    seed: int = 0,
    width: int | None = None,
    shard: Annotated[str, tyro.conf.arg(metavar="I/N")] = "1/1",
) -> int:
    """Record a data set for training planners, as Parquet files.

    Args:
        paths: Scene files or folders. Without any, the bundled scenes.
        out: The folder. The same command resumes, and one with more scenes or more drives adds to it.
        teacher: The planner whose plans are the labels: a built-in name, file.py:name, or a planner's file.
        driver: The planner that drives, if that is not the teacher. It sees only its own inputs.
        teacher_share: The share of the time for which the teacher drives in the driver's place.
        takeover_m: The teacher also drives wherever the two plans are this far apart after 2 s.
        drives: How many times each scene is driven, each with other chances.
        random_starts: Begin each drive at another place along the log.
        duration_s: End each drive after this long.
        perturb: The share of the time in which bursts lead the ego off its plan, such as 0.3. At most 0.5.
        perturb_offset_m: A burst ends up to this far to either side.
        perturb_heading_rad: It ends turned by up to this angle.
        perturb_speed: It multiplies the planned speed by a factor in this range.
        period_s: The time between samples.
        thin_waits: Of a wait at a standstill, keep only the two ends and every Nth sample.
        inputs: The planners' inputs that become columns, separated by commas, or none.
        cameras: The cameras to record, separated by commas, or none.
        scale: The images' size, as a share of 1920 x 1080 or of --size.
        size: For a reconstructed log's own cameras, the size of its photographs.
        jpeg_quality: Store images as JPEG of this quality. The default is PNG, which loses nothing.
        traffic: Traffic modes, separated by commas.
        rules: The preset of rules.
        tag: Keep only the scenes with this tag. It may be repeated.
        seed: For the perturbations, the teacher's turns and the planners' random keys.
        width: How many episodes step together.
        shard: Record only the Ith of N parts of the scenes, counting from 1.
    """
    part, names = parsed_shard(shard), _listed(cameras)
    if not perturb and (perturb_offset_m, perturb_heading_rad, perturb_speed) != (
        OFFSET_M,
        HEADING_RAD,
        SPEED,
    ):
        raise InputError(
            "the size of a perturbation needs --perturb SHARE, which says how often there is one"
        )
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the sensor shares the GPU

    from odyssey_jax.api import BUNDLED
    from odyssey_jax.campaign.scene_list import list_scenes
    from odyssey_jax.dataset.perturbation import Perturbation
    from odyssey_jax.dataset.recording import EMPTY, record
    from odyssey_jax.engine.sensor_choice import Rendering
    from odyssey_jax.inputs.cameras import Cameras
    from odyssey_jax.scene.scorability import UNSCORABLE

    episodes = record(
        list_scenes(paths or BUNDLED, tags=tag),
        out=out,
        teacher=teacher,
        driver=driver,
        teacher_share=teacher_share,
        takeover_m=takeover_m,
        perturbation=Perturbation(
            share=perturb, offset_m=perturb_offset_m, heading_rad=perturb_heading_rad, speed=perturb_speed
        ),
        drives=drives,
        random_starts=random_starts,
        duration_s=duration_s,
        period_s=period_s,
        thin_waits=thin_waits,
        inputs=_listed(inputs),
        cameras=Cameras(names=names, scale=scale, size=size) if names else None,
        jpeg_quality=jpeg_quality,
        sensor=Rendering(gaussians=gaussians, fixer=fixer, schematic=schematic, look_seed=look_seed),
        traffic=_listed(traffic),
        rules=rules,
        seed=seed,
        width=width,
        shard=part,
        progress=True,
    )
    complete = episodes["status"] == "complete"
    print(f"{out}: {episodes['rows'].sum():,} rows from {complete.sum()} of {len(episodes)} episodes")
    for what, column in (
        ("Ended by", episodes["end"][complete]),
        ("Not recorded", episodes["status"][~complete]),
    ):
        if len(column):
            print(f"{what}:", ", ".join(f"{name} ({count})" for name, count in column.value_counts().items()))
    return 0 if complete.any() and episodes["status"].isin(["complete", EMPTY, UNSCORABLE]).all() else 1


def _listed(names: str) -> tuple[str, ...]:
    return () if names.strip().lower() == "none" else tuple(name.strip() for name in names.split(","))
