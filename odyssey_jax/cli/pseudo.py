"""`odyssey pseudo`."""

import contextlib
import functools
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import tyro

from odyssey_jax.cli.options import Fixer, Gaussians, Jpeg, LookSeed, Schematic
from odyssey_jax.errors import InputError

if TYPE_CHECKING:
    from odyssey_jax.engine.failures import Failure
    from odyssey_jax.engine.sensor_choice import Rendering
    from odyssey_jax.navsim.pseudo.cameras import RecordedImages, RenderedImages
    from odyssey_jax.navsim.pseudo.run import Outcome

_FAILURES_SHOWN = 10
_SHORT = {
    "no_at_fault_collisions": "NC",
    "drivable_area_compliance": "DAC",
    "driving_direction_compliance": "DDC",
    "traffic_light_compliance": "TLC",
    "ego_progress": "EP",
    "time_to_collision_within_bound": "TTC",
    "lane_keeping": "LK",
    "history_comfort": "HC",
    "two_frame_extended_comfort": "EC",
    "comfort": "C",
}


def run(
    scenes: tyro.conf.Positional[tuple[Path, ...]] = (),
    *,
    planner: str,
    out: Path | None = None,
    retry_failed: Annotated[bool, tyro.conf.FlagCreatePairsOff] = False,
    stages: Literal[1, 2] | None = None,
    metric: Literal["epdms", "pdms"] = "epdms",
    traffic: Literal["nr", "r"] | None = None,
    split: Path | None = None,
    every: Annotated[float | None, tyro.conf.arg(metavar="SECONDS")] = None,
    seed: int = 0,
    images: Annotated[tuple[Path, ...], tyro.conf.UseAppendAction] = (),
    gaussians: Gaussians = None,
    fixer: Fixer = None,
    jpeg: Jpeg = False,
    schematic: Schematic = False,
    look_seed: LookSeed = None,
) -> int:
    """Score a planner as NAVSIM does: on single 4 s plans, in one stage or two.

    Args:
        scenes: Scene files or folders. Without any, the bundled scenes.
        planner: A built-in name such as log, route or stand; file.py:name; module:name; or agent.yaml.
        out: A folder for NAVSIM's result CSV, which is named for the time. The same command again resumes.
        retry_failed: Also ask again for the samples in --out that failed through the planner's own fault.
        stages: The default is 2, where the scenes, the metric and the traffic allow it.
        metric: That of NAVSIM v2 or of v1.
        traffic: Replayed or reactive. The default is nr for one stage; two stages are always r.
        split: A split file of NAVSIM. Every scene that it names must be there.
        every: The time between samples of a long scene. The default is 0.5 for one stage and 50 for two.
        seed: For the planner's random keys.
        images: For a camera planner on scenes from OpenScene, a folder of sensor_blobs. It may be repeated.
    """
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # a PyTorch planner shares the GPU

    from rich.console import Console
    from rich.progress import track

    from odyssey_jax.api import BUNDLED
    from odyssey_jax.campaign.identity.configuration import recorded, versions
    from odyssey_jax.campaign.planner_lookup import resolve_planner
    from odyssey_jax.campaign.redaction import encodable
    from odyssey_jax.campaign.scene_list import list_scenes
    from odyssey_jax.engine.host_planner import HostPlanner
    from odyssey_jax.engine.sensor_choice import Rendering
    from odyssey_jax.episode.cache import keep_compilations
    from odyssey_jax.inputs.observation import perception
    from odyssey_jax.navsim.pseudo import run as running
    from odyssey_jax.navsim.pseudo.planning import OpenLoopPlanner
    from odyssey_jax.navsim.pseudo.schedule import schedule
    from odyssey_jax.sources.openscene.split import read_split

    if retry_failed and out is None:
        raise InputError("only a run with --out has failed samples to retry")
    wanted = None if split is None else read_split(split)
    plan = schedule(
        list_scenes(scenes or BUNDLED),
        split=wanted,
        metric=metric,
        traffic=traffic,
        stages=stages,
        every_s=every,
    )
    if out is not None:
        out.mkdir(parents=True, exist_ok=True)
        if not os.access(out, os.W_OK):
            raise InputError(f"--out {out}: this folder cannot be written to")
    keep_compilations()
    with contextlib.ExitStack() as stack:
        driver, console = resolve_planner(planner), Console(stderr=True)
        if isinstance(driver, HostPlanner):
            stack.callback(driver.close)
            driver._take_seed(seed)
        rendering = Rendering(
            gaussians=gaussians, fixer=fixer, jpeg=jpeg, schematic=schematic, look_seed=look_seed
        )
        source, drawn = _image_source(driver, images, rendering)
        if source:
            stack.callback(source.close)
        inputs = [*driver.inputs, *getattr(driver, "_privileged", ())]
        about = {
            "inputs": inputs,
            "perception": perception(inputs),
            "sensor": source and recorded(source.settings()),
            "metric": metric,
            "traffic": plan.traffic,
            "stages": plan.stages,
            "seed": seed,
            "versions": versions(),
        }
        open_loop = OpenLoopPlanner(driver, seed=seed, images=source)
        if out is not None:
            journal = running.journal_for(
                out, driver, plan, about | {"images": drawn}, retry_failed=retry_failed
            )
            open_loop.journal = stack.enter_context(journal)
        bar = functools.partial(track, description="Scoring", console=console, transient=True)
        outcome = running.run(plan, open_loop, bar if console.is_terminal else iter)
    failures = {token: failure._asdict() for token, failure in open_loop.failures.items()}
    name = encodable(planner)
    seen = "" if about["perception"] == "none" else f", perception: {about['perception']}"
    saved = None if out is None else outcome.save(out, {"planner": name, **about, "failures": failures})
    _report(
        outcome, open_loop.failures, f"{name}, {metric.upper()}, traffic {plan.traffic}{seen}", plan.stages
    )
    if saved:
        print(encodable(str(saved)))
    return 1 if open_loop.failures else 0


def _image_source(
    planner: Any, folders: tuple[Path, ...], rendering: "Rendering"
) -> "tuple[RenderedImages | RecordedImages | None, str]":
    """With text that changes whenever the code or the files of rendered images do."""
    from odyssey_jax.campaign.identity.source_files import digest, file_stamp, module_hashes
    from odyssey_jax.engine.sensor_choice import Rendering, gaussians_for, sensor_for
    from odyssey_jax.navsim.pseudo.cameras import RecordedImages, RenderedImages

    asked = rendering != Rendering()
    if "cameras" not in planner.inputs:
        if folders or asked:
            raise InputError("there are no images to give: the planner's inputs do not include 'cameras'")
        return None, ""
    if folders:
        if asked:
            raise InputError(
                "--images takes NAVSIM's own images, so it does not go with options for rendering"
            )
        return RecordedImages(folders), ""
    sensor, path = sensor_for(planner, rendering), gaussians_for(planner, rendering)
    assert sensor is not None
    files = [] if path is None else sorted(file for file in (path, *path.rglob("*")) if file.is_file())
    code = sorted(module_hashes([type(sensor).__module__], set()).items())
    drawn = digest(repr([*map(file_stamp, files), code]).encode())
    return RenderedImages(sensor, drawn), drawn


def _report(outcome: "Outcome", failures: "dict[str, Failure]", title: str, stages: int) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    from odyssey_jax.errors import first_few

    if outcome.left_out:
        print(
            f"odyssey: warning: too short, or without lawful starts: {first_few(outcome.left_out)}",
            file=sys.stderr,
        )
    for token, failure in list(failures.items())[:_FAILURES_SHOWN]:
        print(f"odyssey: {token}: {failure.status}: {failure.reason}", file=sys.stderr)
    if len(failures) > _FAILURES_SHOWN:
        print(f"odyssey: and {len(failures) - _FAILURES_SHOWN} more that are not valid", file=sys.stderr)
    lines = {"first": "_stage_one", "second": "_stage_two", "both": " "} if stages == 2 else {"mean": ""}
    rows, summary = outcome.table[: -len(lines)], outcome.table[-len(lines) :].to_dict("records")
    names = [name for column in outcome.table for name in _SHORT if column in (name, f"{name}_stage_one")]
    caption = f"{rows['valid'].sum()} of {len(rows)} samples are valid"
    if stages == 1 and failures:
        caption += "; the others count as 0"
    if stages == 2:
        caption += f"; groups with too few starts: {outcome.dropped}"
    headers = (Column(name, justify="right") for name in (*map(_SHORT.__getitem__, names), "score"))
    table = Table("", *headers, title=Text(title), caption=caption, box=box.SIMPLE, padding=0)
    for (label, suffix), row in zip(lines.items(), summary, strict=True):
        values = [*(row.get(name + suffix) for name in names), row["score"]]
        table.add_row(
            label, *("" if value is None else f"{100 * value:.1f}".replace("nan", "-") for value in values)
        )
    Console().print(table)
