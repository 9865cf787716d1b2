"""A data set's folder: `dataset.json` says what was recorded, and `data` has a file for each episode."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from odyssey_jax.campaign.identity.dependencies import Dependencies
from odyssey_jax.campaign.identity.manifest import changes
from odyssey_jax.errors import InputError, first_few
from odyssey_jax.files import DRAFTS, locked, matching, write_file
from odyssey_jax.scene.file import SUFFIX, file_name

# Every later release reads this format. Adding a key or a column needs no new version.
FORMAT_VERSION = 1
MANIFEST, DATA = "dataset.json", "data"


class EpisodeKey(NamedTuple):
    """Which episode a file holds. These are also its first columns."""

    scene: str
    traffic: str
    drive: int

    def file(self, folder: Path) -> Path:
        """Where its file lies."""
        stem = file_name(self.scene).removesuffix(SUFFIX)
        return folder / DATA / f"{stem}+{self.traffic}+{self.drive}.parquet"


@dataclass(frozen=True)
class Manifest:
    """All that decides the rows of an episode."""

    configuration: dict[str, Any]
    scenes: dict[str, str]  # the hash of each
    sensor_files: dict[str, Any]  # by scene, as in a results folder
    dependencies: Dependencies

    def differences(self, now: "Manifest") -> list[str]:
        """What makes `now` another run. More scenes do not."""
        found = [*changes(self.configuration, now.configuration)]
        found += self.dependencies.differences(now.dependencies)
        if not found:
            found += [f"{name}: another value" for name in self.dependencies.changed_values(now.dependencies)]
        lists = {
            "scenes left out": [name for name in self.scenes if name not in now.scenes],
            "scenes with other contents": _unequal(self.scenes, now.scenes),
            "scenes with other Gaussians": _unequal(self.sensor_files, now.sensor_files),
        }
        return found + [f"{what}: {first_few(names)}" for what, names in lists.items() if names]

    def write(self, folder: Path) -> None:
        """Write `dataset.json`."""
        fields = {"format_version": FORMAT_VERSION, **dataclasses.asdict(self)}
        write_file(folder / MANIFEST, json.dumps(fields, indent=1))

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        """That of a folder of this release or an earlier one."""
        if not (path := folder / MANIFEST).is_file():
            raise InputError(f"{folder}: this is not a data set; it has no {MANIFEST}")
        try:
            data = json.loads(path.read_bytes())
            check_version(path, data["format_version"])
            parts = {key: dict(data[key]) for key in ("configuration", "scenes", "sensor_files")}
            return cls(**parts, dependencies=Dependencies.read(data["dependencies"]))
        except InputError:
            raise
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise InputError(f"{path}: damaged, or not the manifest of a data set ({error!r})") from error


def check_version(path: Path, version: int) -> None:
    """Refuse a file of a later release."""
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path}: it has data set format {version}, and this version reads up to {FORMAT_VERSION}; "
            "upgrade odyssey-jax"
        )


def files_in(folder: Path) -> list[Path]:
    """The files of the episodes that are recorded, by name."""
    return matching(folder / DATA, "*.parquet")


@contextlib.contextmanager
def writing(folder: Path, manifest: Manifest) -> Iterator[Manifest]:
    """Hold the folder of this run, new or to be resumed. A run that has no episode gives way to any other."""
    with locked(folder):
        if (folder / MANIFEST).exists():
            earlier = Manifest.read(folder)
            manifest = _continued(folder, earlier, manifest) if files_in(folder) else manifest
        elif (folder / DATA).exists():
            raise InputError(f"{folder} has {DATA} but no {MANIFEST}: choose another folder")
        manifest.write(folder)
        (folder / DATA).mkdir(exist_ok=True)
        for draft in (folder / DATA).glob(DRAFTS):
            draft.unlink()
        yield manifest


def _continued(folder: Path, earlier: Manifest, now: Manifest) -> Manifest:
    """Only the scenes that have a file bind a later run, so one that has failed can be mended."""
    stems = {file.name.rsplit("+", 2)[0] + SUFFIX for file in files_in(folder)}
    scenes = {name: digest for name, digest in earlier.scenes.items() if file_name(name) in stems}
    files = {name: found for name, found in earlier.sensor_files.items() if name in scenes}
    if differences := dataclasses.replace(earlier, scenes=scenes, sensor_files=files).differences(now):
        listed = first_few(differences, most=12, separator="\n  ")
        raise InputError(f"{folder} holds another data set, so choose another folder. It has\n  {listed}")
    return dataclasses.replace(
        now,
        sensor_files=files | now.sensor_files,
        dependencies=earlier.dependencies.joined(now.dependencies),
    )


def _unequal(was: dict[str, Any], now: dict[str, Any]) -> list[str]:
    return [name for name in was if name in now and was[name] != now[name]]
