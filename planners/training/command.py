"""`odyssey train`."""

import dataclasses
import logging
from pathlib import Path
from typing import Annotated, Any, Literal

import tyro

from odyssey_jax.errors import InputError
from planners.training.settings import METHODS, Settings

SCENE_SEED = 101  # of generated training scenes. Test on another
MAX_IRREGULAR = 10_000


def run(
    scenes: tyro.conf.Positional[tuple[Path, ...]] = (),
    *,
    out: Path,
    planner: Literal[
        "learned",
        "learned-command",
        "ltf",
        "ltf-command",
        "diffusion-drive",
        "diffusion-drive-command",
        "ppo",
    ] = "learned",
    dataset: Annotated[tuple[Path, ...], tyro.conf.UseAppendAction] = (),
    generate: int | None = None,
    irregular: int = 0,
    rounds: int = Settings.rounds,
    drives: int = Settings.drives,
    steps: int = Settings.steps,
    fine_tune: int = Settings.fine_tune,
    traffic: str = ",".join(Settings.traffic),
    seed: int = Settings.seed,
    start: str | None = None,
) -> int:
    """Train a small planner. Run it again to resume.

    Args:
        scenes: Scene files or folders. Without any, and without --generate, the bundled scenes.
        out: The folder for checkpoints, planner.npz and history.csv.
        planner: ltf and diffusion-drive see cameras. With -command, a planner does not see the SD route.
            ppo learns from rewards, and the others imitate the expert.
        dataset: A folder of `odyssey dataset` for a camera planner, in the place of scenes. Repeat for more.
        generate: Train on this many scenes of `odyssey generate --seed 101`, which are made in OUT/scenes.
        irregular: Also train on this many short scenes with irregular maps, which are made there too.
        rounds: Each ends in a checkpoint. In imitation, the expert drives in the first.
        drives: The most scenes that a round drives.
        steps: Gradient steps in each round.
        fine_tune: Gradient steps on the smooth score through the simulator, after the last round.
        traffic: nr, r or nr,r. Rounds take them in turn.
        seed: For the first weights, and for every random choice.
        start: A trained planner to go on from: the name of a shipped one, or a planner.npz.
    """
    settings = Settings(
        planner=planner,
        rounds=rounds,
        drives=drives,
        steps=steps,
        fine_tune=fine_tune,
        traffic=tuple(kind.strip() for kind in traffic.split(",")),
        seed=seed,
        datasets=tuple(map(str, dataset)),
    )
    if generate is not None and (scenes or dataset or generate < 1):
        raise InputError("--generate takes a count of at least 1, and stands in the place of scene files")
    if not 0 <= irregular <= MAX_IRREGULAR:
        raise InputError(f"--irregular takes a count from 0 to {MAX_IRREGULAR}, not {irregular}")
    if irregular and dataset:
        raise InputError("--dataset stands in the place of scenes, so it cannot go with --irregular")

    from odyssey_jax.api import BUNDLED
    from planners.training.checkpoints import PLANNER
    from planners.training.loop import check_start, train

    logging.basicConfig(format="%(message)s")  # or Orbax does, with a level and a module before each warning
    first = None if start is None else _trained(start)
    check_start(settings, first)
    sources = _generated(out, generate) if generate else scenes or None
    if irregular:
        sources = [*(sources or [BUNDLED]), *_irregular(out, irregular)]
    train(sources, **dataclasses.asdict(settings), start=first, out=out, progress=True)
    print(f"Evaluate it with: odyssey eval --planner {out / PLANNER}")
    return 0


def _trained(name: str) -> Any:
    """A shipped planner, or the one in a file."""
    from planners.training.weights import load

    shipped = name in METHODS and METHODS[name].shipped
    return Settings(planner=name).planner_type() if shipped else load(name)


def _generated(out: Path, count: int) -> list[Path]:
    """The files of the first `count` scenes. A run that has begun to train keeps the ones it has."""
    from odyssey_jax.generate.scenes import write_scenes
    from odyssey_jax.generate.towns import Towns

    def files() -> list[Path]:
        return sorted((out / "scenes").glob(f"town-{SCENE_SEED}-*"))[:count]

    if len(files()) < count:
        _check_not_begun(out)
        write_scenes(Towns(), out / "scenes", count=count, seed=SCENE_SEED)
    return files()


def _irregular(out: Path, count: int) -> list[Path]:
    """The files of the first `count` irregular scenes."""
    from odyssey_jax.generate.irregular import irregular_scene
    from odyssey_jax.scene.file import add_scene

    files = [out / "scenes" / f"irregular-{seed:04d}.scene.npz" for seed in range(count)]
    if missing := [seed for seed, file in enumerate(files) if not file.exists()]:
        _check_not_begun(out)
        print(f"Making {len(missing)} irregular scenes in {out / 'scenes'}", flush=True)
        for seed in missing:
            add_scene(irregular_scene(seed), out / "scenes")
    return files


def _check_not_begun(out: Path) -> None:
    from planners.training.checkpoints import MANIFEST

    if (out / MANIFEST).exists():
        raise InputError(f"{out} holds another run, with other scenes, so choose another folder")
