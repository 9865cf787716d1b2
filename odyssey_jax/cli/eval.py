"""`odyssey eval`, and `odyssey merge`, which joins its shards."""

import os
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import tyro

from odyssey_jax.cli.options import Fixer, Gaussians, Jpeg, LookSeed, Schematic, parsed_shard
from odyssey_jax.cli.report import add_report
from odyssey_jax.errors import InputError, install_hint

if TYPE_CHECKING:
    import pandas as pd

    from odyssey_jax.report.results import Results

_SHOWN = ("RouteDS", "SDC", "RC", "PLCA", "PLCS", "Eff.", "Comf.")
_FAILURES_SHOWN = 10


def run(
    paths: tyro.conf.Positional[tuple[Path, ...]] = (),
    *,
    planner: str | None = None,
    scenes: Annotated[str | None, tyro.conf.arg(metavar="SET|NAMES|@FILE")] = None,
    traffic: str = "nr,r",
    rules: str = "official",
    tag: Annotated[tuple[str, ...], tyro.conf.UseAppendAction] = (),
    out: Path | None = None,
    retry_failed: Annotated[bool, tyro.conf.FlagCreatePairsOff] = False,
    seed: int = 0,
    width: int | None = None,
    shard: Annotated[str, tyro.conf.arg(metavar="I/N")] = "1/1",
    gpus: str | None = None,
    ray: Annotated[str | None, tyro.conf.arg(metavar="ADDRESS")] = None,
    gaussians: Gaussians = None,
    fixer: Fixer = None,
    jpeg: Jpeg = False,
    schematic: Schematic = False,
    look_seed: LookSeed = None,
    record: Annotated[bool, tyro.conf.FlagCreatePairsOff] = False,
    max_steps: int | None = None,
    replan_ticks: int = 1,
    start_lane_shift: int = 0,
    start_speed_delta: float = 0.0,
    start_accel_delta: float = 0.0,
) -> int:
    """Evaluate a planner.

    Args:
        paths: Scene files or folders. Without any, the bundled scenes.
        planner: A built-in name such as log, route or stand; file.py:name; module:name; or agent.yaml.
            It is required, except that with --gaussians the default is camera.
        scenes: Drive only the benchmark's set all, mini or debug, or the scenes of a list or of a file.
        traffic: Traffic modes, separated by commas.
        rules: The preset of rules.
        tag: Keep only the scenes with this tag. It may be repeated.
        out: A folder for the results and their report. Running the same command again resumes.
        retry_failed: Also drive again the episodes in --out that failed through the planner's own fault.
        seed: For the planner's random keys.
        width: How many episodes step together. The default suits the device.
        shard: Drive only the Ith of N parts of the scenes, counting from 1. `odyssey merge` joins them.
        gpus: The GPUs to use, such as 0,2. The default is all of them.
        ray: Spread the scenes over this Ray cluster. `local` starts one on this machine.
        record: Write every tick's observation, images and plan into --out.
        max_steps: End each episode at this tick. With this or the next four, a run is not the benchmark's.
        replan_ticks: The controller takes only every Nth plan, and tracks it in between.
        start_lane_shift: Start one or two lanes to the left, or to the right if negative.
        start_speed_delta: Warm up at a constant speed, so many m/s above the log's mean.
        start_accel_delta: Warm up at a constant acceleration, so many m/s^2 above the log's mean.
    """
    if planner is None and gaussians is None:
        raise InputError("--planner is required: a built-in name such as route, file.py:name, or agent.yaml")
    part = parsed_shard(shard)
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # a PyTorch planner shares the GPU
    if gpus is not None:
        _use_gpus(gpus, ray)

    from odyssey_jax.api import BUNDLED, evaluate
    from odyssey_jax.campaign.scene_list import list_scenes
    from odyssey_jax.engine.sensor_choice import Rendering
    from odyssey_jax.rules import as_rules

    with_options = as_rules(rules).with_options(
        max_steps=max_steps,
        replan_ticks=replan_ticks,
        lane_shift=start_lane_shift,
        speed_delta_mps=start_speed_delta,
        accel_delta_mps2=start_accel_delta,
    )
    results = evaluate(
        "camera" if planner is None else planner,
        list_scenes(paths or BUNDLED, tags=tag),
        traffic=[mode.strip() for mode in traffic.split(",")],
        rules=with_options,
        seed=seed,
        width=width,
        progress=True,
        out=out,
        shard=part,
        ray=ray,
        sensor=Rendering(
            gaussians=gaussians, fixer=fixer, jpeg=jpeg, schematic=schematic, look_seed=look_seed
        ),
        retry_failed=retry_failed,
        only=scenes,
        record=record,
    )
    code = conclude(results)
    if out is not None:
        add_report(results, out)
    return code


def merge(
    shards: tyro.conf.Positional[tuple[Path, ...]],
    *,
    out: Path,
    ignore: Annotated[tuple[str, ...], tyro.conf.UseAppendAction] = (),
) -> int:
    """Join the shards of a run.

    Args:
        shards: The results folder of each shard.
        out: A folder for the whole run. The shards are left as they are.
        ignore: A value that differs among the shards and decides no drive, such as planner._run_id. It may be
            repeated.
    """
    from odyssey_jax.api import load_results
    from odyssey_jax.campaign.merge import merge as join

    join(shards, out, ignore=ignore)
    code = conclude(results := load_results(out))
    add_report(results, out)
    return code


def conclude(results: "Results") -> int:
    """Print the failures and the sheets. Returns the exit code."""
    from odyssey_jax.campaign.results import counted, left_out

    runs = counted(results.runs)
    failures = runs[runs["status"] != "complete"]
    for row in failures.head(_FAILURES_SHOWN).itertuples():
        print(f"odyssey: {row.scene} ({row.react}): {row.status}: {row.reason}", file=sys.stderr)
    if len(failures) > _FAILURES_SHOWN:
        print(f"odyssey: and {len(failures) - _FAILURES_SHOWN} more that are not complete", file=sys.stderr)
    flawed = runs[(runs["status"] == "complete") & (runs["reason"] != "")]
    for row in flawed.drop_duplicates("scene").itertuples():
        print(f"odyssey: warning: {row.scene}: {row.reason}", file=sys.stderr)
    print_summary(results.summary)
    for line in left_out(results.runs):
        print(line)
    return 0 if results.final else 1


def visible_gpus(chosen: str, visible: str | None) -> str:
    """CUDA_VISIBLE_DEVICES for the chosen GPUs, which count among those that were `visible` before.

    >>> visible_gpus("0,2", None), visible_gpus("1", "4,5")
    ('0,2', '5')
    """
    if not re.fullmatch(r" *\d+ *(, *\d+ *)*", chosen):
        raise InputError(f"--gpus is numbers separated by commas, such as 0,2, not {chosen!r}")
    numbers = sorted({int(number) for number in chosen.split(",")})
    if visible is None:
        return ",".join(map(str, numbers))
    names = [name for name in visible.split(",") if name]
    if numbers[-1] >= len(names):
        raise InputError(
            f"--gpus {chosen}: CUDA_VISIBLE_DEVICES={visible} leaves {len(names)}, counted from 0"
        )
    return ",".join(names[number] for number in numbers)


def _use_gpus(chosen: str, ray: str | None) -> None:
    """Hide the other GPUs from JAX, from the planner and from the processes that are started later."""
    if ray not in (None, "local"):
        raise InputError("--gpus chooses among this machine's GPUs, so it does not go with a Ray address")
    visible = os.environ["CUDA_VISIBLE_DEVICES"] = visible_gpus(
        chosen, os.environ.get("CUDA_VISIBLE_DEVICES")
    )

    import jax

    found = sum(device.platform == "gpu" for device in jax.local_devices())
    if found != len(visible.split(",")):
        raise InputError(
            f"--gpus {chosen}: JAX finds {found} of these; check nvidia-smi. {install_hint('cuda')}"
        )


def print_summary(summary: "pd.DataFrame") -> None:
    """One line for each traffic mode."""
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    from odyssey_jax.campaign.results import score_label

    about = summary.iloc[0]
    notes = [f"{about['rules']} rules", f"shard {about['shard']}" if about["shard"] else ""]
    if about["sensor"]:
        notes += [about["sensor"], f"refiner: {about['fixer']}" if about["fixer"] else ""]
    if benchmark := summary["benchmark_set"].all():
        notes.append("the benchmark's set")
    elif about["scene_set"] != "custom" or "+" in about["rules"]:
        notes += ["" if about["scene_set"] in ("all", "custom") else f"the {about['scene_set']} set"]
        notes.append("not the benchmark")
    if benchmark or about["perception"] != "none":
        notes.append(f"perception: {about['perception']}")
    title = Text(", ".join([about["agent"], *filter(None, notes)]))
    failed = (summary["n_model_fail"] > 0).any() or not summary["final"].all()
    table = Table(
        "traffic",
        *(Column(name, justify="right") for name in (score_label(summary), *_SHOWN[1:], "complete")),
        title=title,
        caption="RouteDS counts a failure as 0. The other columns leave it out." if failed else None,
        box=box.SIMPLE,
    )
    for sheet in summary.to_dict("records"):
        values = (f"{sheet[name]:.{3 if name == 'RC' else 1}f}".replace("nan", "-") for name in _SHOWN)
        done = f"{sheet['n_complete']}/{sheet['n_expected']}" + ("" if sheet["final"] else " (not final)")
        table.add_row(Text(sheet["react"]), *values, done)
    Console().print(table)
