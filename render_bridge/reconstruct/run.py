"""A whole reconstruction: check the log, fit it, and write its folder."""

import io
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd
import torch
from PIL import Image

from odyssey_jax.errors import naming
from odyssey_jax.files import locked, write_file
from odyssey_jax.scene.file import save_scene
from odyssey_jax.sources.reading import warn
from render_bridge import quality
from render_bridge.files.archive import read_archive, save_gaussians
from render_bridge.logs import Photo, SensorLog, check_log, read_log
from render_bridge.progress import Report, reporting
from render_bridge.quality.images import pair
from render_bridge.quality.perceptual import MIN_SIDE
from render_bridge.reconstruct import page
from render_bridge.reconstruct.export import Painter, gaussians_of
from render_bridge.reconstruct.fit import Fit
from render_bridge.reconstruct.folder import CURVES, PAGE, QUALITY, VIDEO, Folder
from render_bridge.reconstruct.settings import Settings

# Of `minutes`, this is kept for the files and the metrics; and the steps get half, whatever the rest takes.
WRITING_S, SCORING_S_A_PIXEL, LEAST_FITTING_SHARE = 10.0, 1e-5, 0.5
METRICS = ["psnr", "ssim", "lpips"]


@dataclass(frozen=True, eq=False)
class Reconstruction:
    """The files of a finished fit.

    Attributes:
        scene: None if the log cannot be driven in, as when the car stands throughout.
        quality: A row for each held-out image, with `camera`, `frame`, `psnr`, `ssim` and `lpips`.
        seconds: The wall time of the steps.
    """

    folder: Path
    gaussians: Path
    scene: Path | None
    page: Path
    quality: pd.DataFrame
    steps: int
    seconds: float


def reconstruct_log(
    log: SensorLog | str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    scale: float = 1.0,
    frames: slice = slice(None),
    cameras: Sequence[str] | None = None,
    hold_out: int | None = None,
    minutes: float | None = None,
    steps: int | None = None,
    colour_correction: bool = True,
    coverage_sampling: bool = True,
    ground: bool = True,
    seed: int = 0,
    device: str | torch.device | None = None,
    overwrite: bool = False,
    progress: bool = True,
) -> Reconstruction:
    """Fit Gaussians to a log, and write them to a folder with a Scene and a page.

    The same call resumes a fit that was cut short, and returns a finished one at once.

    Args:
        scale: Of the photographs.
        frames: By their numbers.
        cameras: The default is all of them.
        hold_out: N. Frames whose number is N // 2 modulo N are not trained on, but drawn and scored.
        minutes: Of wall time for the whole call. Without it or `steps`, there are 17.5 steps for each
            image, and 20,000 at least.
        steps: In place of `minutes`. On a CPU, such a fit repeats bit for bit on the same number of threads.
        colour_correction: This and the next two turn off a part of the method, for ablations.
        device: The default is the GPU, if torch has one.
        overwrite: Begin anew, in place of whatever reconstruction the folder holds.
    """
    start = time.monotonic()
    parts = {"colour_correction": colour_correction, "coverage_sampling": coverage_sampling, "ground": ground}
    settings = Settings(scale=scale, hold_out=hold_out, minutes=minutes, steps=steps, seed=seed, **parts)
    log = (log if isinstance(log, SensorLog) else read_log(log)).select(frames=frames, cameras=cameras)
    for warning in log.warnings:
        warn(f"{log.name}: {warning}")
    check_log(log)
    held_out = [photo for photo in log.photos if settings.holds_out(photo.frame)]
    for camera, photo in {photo.camera: photo for photo in held_out}.items():
        with naming(f"the images of {camera!r} cannot be scored at the scale {scale:g}"):
            pair(
                image := log.image(photo, scale),
                image,
                log.mask(photo, scale),
                metric="LPIPS",
                least=MIN_SIDE,
            )
    with locked(Path(out)), reporting(progress) as report:
        folder = Folder(Path(out), log, settings, overwrite=overwrite)
        if folder.result is None:
            fit = Fit(log, settings, device=device, state=folder.state(), report=report)
            if fit.scene is None:
                warn(f"{fit.no_scene}. The Gaussians are written all the same")
            if fit.seconds and not fit.steps:
                _fit_into_minutes(fit, start, held_out)
            folder.begin()
            _fit(fit, folder, report)
            _write(fit, folder, log, held_out, report)
    assert folder.result is not None
    table = pd.DataFrame(columns=["camera", "frame", *METRICS])
    if (folder.path / QUALITY).exists():
        table = pd.read_csv(folder.path / QUALITY, converters={"camera": str})
    scene = folder.scene if folder.scene.exists() else None
    spent = folder.result["steps"], folder.result["seconds"]
    return Reconstruction(folder.path, folder.gaussians, scene, folder.path / PAGE, table, *spent)


def _fit_into_minutes(fit: Fit, start: float, held_out: list[Photo]) -> None:
    """Take from the steps' time what has passed, with that of compiling, and what the end will need."""
    fit.run(until=1e-12)
    pixels = sum(photo.lens.width * photo.lens.height for photo in held_out) * fit.settings.scale**2
    rest_s = time.monotonic() - start + WRITING_S + SCORING_S_A_PIXEL * pixels * (fit.device.type == "cpu")
    fit.seconds = max(fit.seconds - rest_s, LEAST_FITTING_SHARE * fit.seconds)


def _fit(fit: Fit, folder: Folder, report: Report) -> None:
    def after_step() -> None:
        folder.checkpoint.save(fit)
        psnr = f", {fit.curves[-1][2]:.1f} dB" if fit.curves else ""
        report(f"Step {fit.steps:,}, {fit.cloud.count:,} Gaussians{psnr}", fit.progress)

    fit.run(after_step=after_step)
    folder.checkpoint.save(fit, now=True)


def _write(fit: Fit, folder: Folder, log: SensorLog, held_out: list[Photo], report: Report) -> None:
    """Every image is drawn from the file, as it was saved."""
    save_gaussians(gaussians_of(fit), folder.gaussians)
    if fit.scene is not None:
        save_scene(replace(fit.scene, name=log.name), folder.scene)  # the name leads to the Gaussians
    painter, scale, rows = Painter(fit, read_archive(folder.gaussians)), fit.settings.scale, []
    for done, photo in enumerate(held_out):
        report("Scoring the held-out images", done / len(held_out))
        image, stream = painter.draw(photo), io.BytesIO()
        Image.fromarray(image).save(stream, "PNG")
        write_file(folder.held_out(photo), stream.getvalue())
        scores = quality.compare(image, log.image(photo, scale), log.mask(photo, scale))
        rows.append({"camera": photo.camera, "frame": photo.frame, **scores})
    table = pd.DataFrame(rows, columns=["camera", "frame", *METRICS])
    if rows:
        write_file(
            folder.path / QUALITY, table.assign(lpips_network=quality.LPIPS_NETWORK).to_csv(index=False)
        )
    curves = pd.DataFrame(fit.curves, columns=["step", "seconds", "psnr", "gaussians"])
    write_file(folder.path / CURVES, curves.to_csv(index=False, float_format="%.10g"))
    report("Writing the page", 0)
    page.write_fly_through(folder.path / VIDEO, fit, painter, log)
    write_file(folder.path / PAGE, page.page(fit, painter, log, held_out, table, curves))
    folder.finish(
        {"steps": fit.steps, "seconds": fit.spent_s, "gaussians": fit.cloud.count, "device": fit.device.type}
    )
