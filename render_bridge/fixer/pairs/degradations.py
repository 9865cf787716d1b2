"""The three fits of a log, and what is drawn from each (appendix B.2)."""

import dataclasses
import io
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from jaxtyping import Bool

from odyssey_jax.files import write_file
from odyssey_jax.scene.file import file_name, save_scene
from render_bridge.files.archive import SUFFIX, save_gaussians
from render_bridge.fixer.pairs.index import (
    ASIDE,
    ASIDE_M,
    CROSS_REFERENCE,
    CYCLE,
    HELD_OUT,
    UNDER_TRAINED,
    Pair,
    Pixels,
    write_png,
)
from render_bridge.fixer.pairs.plan import Choices, Plan
from render_bridge.logs import Photo, SensorLog
from render_bridge.progress import Report
from render_bridge.reconstruct.export import Painter, gaussians_of
from render_bridge.reconstruct.fit import Fit
from render_bridge.reconstruct.folder import Checkpoint
from render_bridge.reconstruct.settings import Settings

STOPS = 4 / 7, 6 / 7, 1.0  # shares of a fit. The last teaches a refiner to leave good images alone
LEAST_EXPLAINED = 0.6  # of a photograph's variance. Poor renderings reach 0.9, and empty ones up to 0.5
WORK = "unfinished"  # a log's folder for checkpoints, and for what the cycle is fitted to


@dataclasses.dataclass(frozen=True)
class Degradations:
    """Each stage can be run again after a kill. `cycle` needs the files that `first_fit` has left."""

    plan: Plan
    choices: Choices
    out: Path
    device: str | torch.device | None
    report: Report

    @property
    def work(self) -> Path:
        return self.out / self.plan.log.name / WORK

    def first_fit(self) -> None:
        """The whole log: under-trained pairs on the way, and from the finished fit the test's images."""
        log, photos = self.plan.log, self.plan.photos
        fit = self._fit(
            "first fit", log.without({photo.frame for photo in photos[HELD_OUT]}), self.choices.scale
        )
        stops = np.random.default_rng(self.choices.seed).permutation(len(photos[UNDER_TRAINED])) % len(STOPS)
        for at, until in enumerate(STOPS):
            self._run("first fit", fit, until)
            painter = Painter(fit, gaussians := gaussians_of(fit))
            # If the fit was resumed beyond this stop, its files are there already.
            for photo in self._missing(
                UNDER_TRAINED, (photos[UNDER_TRAINED][i] for i in np.flatnonzero(stops == at))
            ):
                self._write(UNDER_TRAINED, photo, painter.draw(photo))
        for kind, left_m in (HELD_OUT, 0.0), (ASIDE, ASIDE_M):
            for photo in self._missing(kind, photos[kind]):
                self._write(kind, photo, painter.draw(photo, left_m=left_m))
        gaussians_file, scene_file = first_fit_files(self.out, log.name)
        save_gaussians(gaussians, gaussians_file)
        if fit.scene is not None:
            save_scene(dataclasses.replace(fit.scene, name=log.name), scene_file)
        if photos[CYCLE]:
            self._draw_side_path(fit, painter)

    def cycle(self) -> None:
        """Fit a second scene to drawings from beside the drive, and draw the drive from that one."""
        log, scale = self._untested(), self.choices.scale
        with np.load(self.work / "poses.npz") as file:
            driven, aside, lidar_to_ego = file["driven"], file["aside"], file["lidar_to_ego"]

        def drawn(at: int, pose: np.ndarray) -> Photo:
            lens, file = log.photos[at].lens.pinhole(scale), self.work / f"{at}.png"
            return dataclasses.replace(log.photos[at], lens=lens, camera_to_world=pose, pixels=file, sky=None)

        masks = {
            name: log.mask(photo, scale) for name, photo in {one.camera: one for one in log.photos}.items()
        }
        photos = tuple(drawn(at, pose) for at, pose in enumerate(aside))
        fit = self._fit(
            "cycle", dataclasses.replace(log, photos=photos, masks=masks, lidar_to_ego=lidar_to_ego), 1.0
        )
        self._run("cycle", fit)
        painter, place = Painter(fit), {photo: at for at, photo in enumerate(log.photos)}
        for photo in self._missing(CYCLE, self.plan.photos[CYCLE]):
            self._write(CYCLE, photo, painter.draw(drawn(place[photo], driven[place[photo]])))

    def cross_reference(self) -> None:
        """Fit without some cameras, and draw those."""
        log, scale = self._untested(), self.choices.scale
        seen = log.select(cameras=[name for name in log.cameras if name not in self.plan.unseen])
        self._run("cross-reference", fit := self._fit("cross-reference", seen, scale))
        painter = Painter(fit)
        for photo in self._missing(CROSS_REFERENCE, self.plan.photos[CROSS_REFERENCE]):
            image = exposed_as(painter.draw(photo), log.image(photo, scale), log.mask(photo, scale))
            self._write(CROSS_REFERENCE, photo, image)

    def _untested(self) -> SensorLog:
        return self.plan.log.without(self.plan.test)

    def _draw_side_path(self, fit: Fit, painter: Painter) -> None:
        photos = self._untested().photos
        for at, photo in enumerate(photos):
            self.report(f"{self.plan.log.name}: drawing a path {ASIDE_M:g} m aside", at / len(photos))
            write_png(self.work / f"{at}.png", painter.draw(photo, left_m=ASIDE_M))
        poses = np.array([[painter.pose(photo, left_m) for photo in photos] for left_m in (0.0, ASIDE_M)])
        poses[..., :3, 3] += fit.anchor
        np.savez(stream := io.BytesIO(), driven=poses[0], aside=poses[1], lidar_to_ego=fit.drive.lidar_to_ego)
        write_file(self.work / "poses.npz", stream.getvalue())

    def _fit(self, name: str, log: SensorLog, scale: float) -> Fit:
        """Every fit takes as many steps for each image."""
        images = len(self.plan.log.photos)
        steps = Settings(steps=self.choices.steps).steps_for(images) * len(log.photos) / images
        self.work.mkdir(parents=True, exist_ok=True)
        return Fit(
            log,
            Settings(scale=scale, steps=max(round(steps), 1), seed=self.choices.seed),
            device=self.device,
            state=Checkpoint(self.work / f"{name}.npz").state(),
            report=lambda what, done: self.report(f"{log.name}, {name}: {what.lower()}", done),
        )

    def _run(self, name: str, fit: Fit, until: float = 1.0) -> None:
        checkpoint = Checkpoint(self.work / f"{name}.npz")

        def after_step() -> None:
            checkpoint.save(fit, now=fit.progress >= until)
            self.report(f"{fit.log.name}, {name}: step {fit.steps:,}", fit.progress)

        fit.run(until, after_step=after_step)

    def _pair(self, kind: str, photo: Photo) -> Pair:
        return Pair(self.out, kind, self.plan.log.name, photo.camera, photo.frame)

    def _missing(self, kind: str, photos: Iterable[Photo]) -> Iterable[Photo]:
        missing = [photo for photo in photos if not self._pair(kind, photo).rendering.exists()]
        for done, photo in enumerate(missing):
            self.report(f"{self.plan.log.name}: drawing {kind}", done / len(missing))
            yield photo

    def _write(self, kind: str, photo: Photo, rendering: Pixels) -> None:
        """Both images are cut to the mask's bounding box, and are black where it hides the world."""
        pair, log, scale = self._pair(kind, photo), self.plan.log, self.choices.scale
        mask = log.mask(photo, scale)
        box = tuple(slice(at.min(), at.max() + 1) for at in mask.nonzero())
        if not pair.photograph.exists():
            if not mask[box].all():
                write_png(pair.mask, mask[box])
            write_png(pair.photograph, (log.image(photo, scale) * mask[..., None])[box])
        write_png(pair.rendering, (rendering * mask[..., None])[box])


def first_fit_files(out: Path, log: str) -> tuple[Path, Path]:
    """Where its Gaussians and its Scene are kept."""
    return out / log / f"{log}{SUFFIX}", out / log / file_name(log)


def exposed_as(rendering: Pixels, photograph: Pixels, mask: Bool[np.ndarray, "height width"]) -> Pixels:
    """Give each colour the photograph's mean, by a gain.

    A camera that was not fitted is drawn with another's exposure. A refiner cannot know the right one, and
    would learn to tint every image.
    """
    gains = photograph[mask].mean(axis=0) / rendering[mask].mean(axis=0).clip(1)
    return (rendering * gains[None, None]).round().clip(0, 255).astype(np.uint8)


def shows_too_little(pair: Pair) -> bool:
    """Whether no fitted camera saw what an unseen one shows. Such a pair would teach a refiner to invent."""
    shown = pair.shown()
    rendering, photograph = (
        (image.reshape(-1, 3) if shown is None else image[shown]).astype(np.float32)
        for image in pair.images()
    )
    return bool(
        np.square(rendering - photograph).mean() > (1 - LEAST_EXPLAINED) * photograph.var(axis=0).mean()
    )
