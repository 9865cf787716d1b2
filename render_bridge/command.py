"""`odyssey render`."""

from pathlib import Path
from typing import Annotated

import tyro

from odyssey_jax.errors import InputError

Flag = Annotated[bool, tyro.conf.FlagCreatePairsOff]
IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".gif", ".bmp", ".tif", ".tiff", ".webp")


def run(
    scene: tyro.conf.Positional[Path | None] = None,
    *,
    out: Path | None = None,
    cameras: str = "CAM_F0",
    scale: float = 0.5,
    ticks: Annotated[str, tyro.conf.arg(metavar="START:STOP:STEP")] = ":",
    results: Path | None = None,
    traffic: str | None = None,
    gaussians: Path | None = None,
    fixer: str = "auto",
    look_seed: int | None = None,
    benchmark: Flag = False,
    overwrite: Flag = False,
) -> int:
    """Render the cameras of a scene's log, or of a recorded episode.

    Args:
        scene: A scene file, or a folder that has one. Without one, the first bundled scene.
        out: A file that ends in .mp4, or a folder for PNG images.
        cameras: Names separated by commas, such as CAM_L0,CAM_F0 or a log's own. A video has them in a row.
        scale: Of 1920 x 1080, or of the size of a log's own cameras.
        ticks: One tick, or a range of them such as 100:200 or ::10.
        results: A folder that `odyssey eval` wrote. Its episode in this scene is shown instead of the log.
        traffic: The traffic mode of that episode. The default is nr.
        gaussians: The scene's reconstruction, or the folder that has it. The default is schematic.
        fixer: off, the backend that refines images, a file of `odyssey fixer train`, or BACKEND:FILE.
            The default is torch, given converted weights and --gaussians.
        look_seed: Vary a schematic scene's light, weather and colours. The default is that of --results.
        benchmark: Print the time that an image takes.
        overwrite: Replace different files of the same names.
    """
    if out is None and not benchmark:
        raise InputError("give --out, --benchmark or both")
    if out is not None and out.suffix.lower() in IMAGE_SUFFIXES:
        raise InputError(f"--out {out}: give a folder for the PNG images, or a file that ends in .mp4")
    if traffic is not None and results is None:
        raise InputError("--traffic chooses an episode of --results; give both, or neither for the log")
    import render_bridge

    if results is not None and look_seed is None and gaussians is None:
        from odyssey_jax.campaign.store import Store

        look_seed = (Store(results).manifest.configuration.get("sensor") or {}).get("look_seed")
    sensor = render_bridge.SplatSensor(gaussians=gaussians, fixer=fixer, look_seed=look_seed)

    from odyssey_jax.api import BUNDLED
    from odyssey_jax.scene.file import load_scene, scene_files
    from render_bridge import drive_images

    if len(files := scene_files(scene or BUNDLED)) > 1 and scene is not None:
        raise InputError(f"{scene} has {len(files)} scenes; give the file of one")
    loaded = load_scene(files[0])
    frames = drive_images.frames_of(loaded, sensor, _slice(ticks), results, traffic or "nr")
    chosen = sensor.cameras(loaded, [name.strip() for name in cameras.split(",")], scale=scale)
    about = sensor.settings()
    what = f"{chosen.width}x{chosen.height}, {about['name']}, refiner: {about['fixer']}, on {about['device']}"
    if out is not None:
        write = drive_images.write_video if out.suffix.lower() == ".mp4" else drive_images.write_images
        write(sensor, frames, chosen, out, overwrite=overwrite)
        print(f"Wrote {len(frames)} tick{'' if len(frames) == 1 else 's'} to {out}: {what}")
    if benchmark:
        print(f"{1000 * drive_images.seconds_per_image(sensor, frames, chosen):.1f} ms an image: {what}")
    return 0


def _slice(text: str) -> slice:
    """
    >>> _slice("7"), _slice("::10")
    (slice(7, 8, None), slice(None, None, 10))
    """
    parts = text.split(":")
    numbers = [int(part) if part.isdecimal() else None for part in parts]
    if (
        len(parts) > 3
        or not text
        or numbers[2:] == [0]
        or not all(part.isdecimal() for part in parts if part)
    ):
        raise InputError(f"--ticks is a tick, START:STOP or START:STOP:STEP, not {text!r}")
    return slice(*numbers) if len(parts) > 1 else slice(int(text), int(text) + 1)
