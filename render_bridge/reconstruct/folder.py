"""The folder of a reconstruction. It holds one fit, and no file of the user's is replaced."""

import contextlib
import dataclasses
import hashlib
import json
import os
import time
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from odyssey_jax.errors import InputError
from odyssey_jax.files import DRAFTS, OVERWRITE, replacing, write_file
from odyssey_jax.scene.file import file_name, scene_hash
from render_bridge.files.archive import SUFFIX
from render_bridge.logs import Photo, SensorLog, is_log
from render_bridge.reconstruct.fit import Fit
from render_bridge.reconstruct.settings import Settings

RECORD, CHECKPOINT = "fit.json", "checkpoint.npz"
QUALITY, CURVES, PAGE, VIDEO = "quality.csv", "curves.csv", "index.html", "fly_through.mp4"
FORMAT_VERSION = 1  # of the record and of the checkpoint
SAVE_EVERY_S, SAVING_SHARE = 20.0, 0.01  # the checkpoint is written this often, unless that takes more time


class Checkpoint:
    """The file from which a fit goes on."""

    def __init__(self, path: Path) -> None:
        self.path, self._saved_at, self._saving_s = path, time.monotonic(), 0.0

    def state(self) -> dict[str, np.ndarray] | None:
        """None if there is no file."""
        if not self.path.exists():
            return None
        try:
            with self.path.open("rb") as stream, np.lib.npyio.NpzFile(stream, allow_pickle=False) as arrays:
                return dict(arrays)
        except (zipfile.BadZipFile, EOFError, ValueError) as error:
            raise InputError(
                f"{self.path}: truncated or damaged ({error}); delete it to begin anew"
            ) from error

    def save(self, fit: Fit, *, now: bool = False) -> None:
        """Write the file if it is due."""
        if now or time.monotonic() - self._saved_at >= max(SAVE_EVERY_S, self._saving_s / SAVING_SHARE):
            start = time.monotonic()
            with replacing(self.path) as file:
                np.savez(file, allow_pickle=False, **fit.state())
            self._saved_at = time.monotonic()
            self._saving_s = self._saved_at - start


class Folder:
    """Make it inside `files.locked`."""

    def __init__(self, path: Path, log: SensorLog, settings: Settings, *, overwrite: bool) -> None:
        check_names(log)
        self.path, self.gaussians, self.scene = path, path / f"{log.name}{SUFFIX}", path / file_name(log.name)
        held_out = [self.held_out(photo) for photo in log.photos if settings.holds_out(photo.frame)]
        files = [
            self.gaussians,
            self.scene,
            *(path / name for name in (CHECKPOINT, QUALITY, CURVES, PAGE, VIDEO)),
        ]
        self._record: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "log": log.name,
            "log_sha256": log_digest(log),
            "settings": dataclasses.asdict(settings),
            "files": [file.relative_to(path).as_posix() for file in (*files, *held_out)],
        }
        old = self._read_record()
        differs = [key for key, value in self._record.items() if old.get(key) != value]
        self.result: dict[str, Any] | None = old.get("result") if self.gaussians.is_file() else None
        if is_log(path) and self.scene.exists() and self.scene.name not in old.get("files", ()):
            raise InputError(f"{self.scene} is the map of a log, and is never replaced: write somewhere else")
        if old and differs and not overwrite:
            what = (
                "other settings" if differs[0] == "settings" else "another log, or of other frames or cameras"
            )
            raise InputError(f"{path} holds a reconstruction of {what}: {OVERWRITE}")
        if not old and not overwrite:
            for file in filter(os.path.lexists, (path / RECORD, *files, *held_out)):
                raise InputError(f"{file} exists, and is not of a reconstruction: {OVERWRITE}")
        self._stale = [*old.get("files", ()), *self._record["files"]] if overwrite else []
        self.result = None if overwrite else self.result
        for file in [path / QUALITY, *held_out] if self.result and held_out else ():
            if not file.exists():
                raise InputError(f"{path} holds a finished fit, but {file} is gone: {OVERWRITE}")
        self.checkpoint = Checkpoint(path / CHECKPOINT)

    def held_out(self, photo: Photo) -> Path:
        """Where its rendering goes."""
        return self.path / "held_out" / photo.camera / f"{photo.frame:03d}.png"

    def state(self) -> dict[str, np.ndarray] | None:
        """Of a fit that was cut short."""
        return None if self._stale else self.checkpoint.state()

    def begin(self) -> None:
        """Clear away the fit that is to be overwritten. Until now, bad input has cost nothing."""
        remove_files(self.path, [*self._stale, *(draft.name for draft in self.path.glob(DRAFTS))])
        write_file(self.path / RECORD, json.dumps(self._record, indent=1))

    def finish(self, result: dict[str, Any]) -> None:
        """Note that every file is written."""
        self.result = result
        write_file(self.path / RECORD, json.dumps(self._record | {"result": result}, indent=1))
        remove_files(self.path, [CHECKPOINT])

    def _read_record(self) -> dict[str, Any]:
        """Nothing, unless the file is ours."""
        try:
            record = json.loads((self.path / RECORD).read_bytes())
        except (FileNotFoundError, ValueError):
            return {}
        return record if isinstance(record, dict) and record.keys() >= self._record.keys() else {}


def check_names(log: SensorLog) -> None:
    """Files are named after a log and its cameras."""
    for name in log.name, *log.cameras:
        if Path(name).name != name or name in ("", ".."):
            raise InputError(f"{name!r} cannot be the name of a file: rename that log or camera")


def remove_files(folder: Path, names: Iterable[str]) -> None:
    """Those that lie within the folder, whatever a record says."""
    for file in (folder / name for name in names):
        if file.parent.resolve().is_relative_to(folder.resolve()):
            file.unlink(missing_ok=True)


def log_digest(log: SensorLog) -> str:
    """Of what the log holds, wherever its files lie."""
    digest = hashlib.sha256()

    def add(*values: Any) -> None:
        for value in (value() if callable(value) else value for value in values):
            content = value.read_bytes() if isinstance(value, Path) else value
            content = content.tobytes() if isinstance(content, np.ndarray) else content
            digest.update(content if isinstance(content, bytes) else ascii(content).encode())

    add(log.frames, log.times_s, log.lidar_to_world, log.lidar_to_ego, *log.sweeps, *log.sweeps.values())
    add(log.scene and scene_hash(log.scene), log.scene_start_s, *map(log.masks.get, log.cameras))
    with contextlib.suppress(InputError):  # then there is no Scene
        add(log.mapped_scene and scene_hash(log.mapped_scene(log)))
    for part in *log.photos, *log.tracks:
        add(*vars(part).values())
    return digest.hexdigest()
