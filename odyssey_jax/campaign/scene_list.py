"""The scenes that a run expects. Files stay on disk until their turn comes."""

import contextlib
import hashlib
import os
import tempfile
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from odyssey_jax.errors import InputError
from odyssey_jax.scene.file import MAX_FILE_BYTES, SUFFIX, load_scene, peek_scene, scene_files, scene_hash
from odyssey_jax.scene.types import Scene, benchmark_number
from odyssey_jax.scene.validation import validate


@dataclass(frozen=True)
class Entry:
    """One expected scene. A file whose header cannot be read has the file's name and no hash."""

    name: str
    source: Scene | Path
    hash: str | None = None
    tags: tuple[str, ...] = ()
    benchmark_scene: int | None = None  # its number among the official scenes
    content: bytes | None = field(default=None, repr=False)  # of its file, for a machine that cannot see it
    traffic: tuple[str, ...] | None = None  # the only kinds in which it is driven; None is all of a run's

    def load(self) -> Scene:
        """The scene, if it still is what was listed."""
        if isinstance(self.source, Scene):
            return self.source
        if self.content is None:
            return self._load(self.source)
        with tempfile.TemporaryDirectory() as folder:
            (copy := Path(folder, self.source.name)).write_bytes(self.content)
            try:
                return self._load(copy)
            except InputError as error:
                raise InputError(str(error).replace(str(copy), str(self.source))) from None

    def fingerprint(self) -> str | None:
        """Text that is the same for two entries only if `load` gives the same. None if that is in doubt."""
        if isinstance(self.source, Scene) or self.hash is None:
            return self.hash
        content = self.content or self.portable().content
        return f"{self.hash} {hashlib.sha256(content).hexdigest()}" if content else None

    def portable(self) -> "Entry":
        """This entry with its file inside. One that cannot be read is reported when it is loaded."""
        with contextlib.suppress(OSError):
            if isinstance(self.source, Path) and self.source.stat().st_size <= MAX_FILE_BYTES:
                return replace(self, content=self.source.read_bytes())
        return self

    def _load(self, file: Path) -> Scene:
        scene = load_scene(file)
        if peek_scene(file)[-1] != self.hash:
            raise InputError(f"{file}: the file has changed since the run began")
        return scene


Source = Scene | Entry | str | os.PathLike


def list_scenes(sources: Source | Iterable[Source], *, tags: Iterable[str] = ()) -> list[Entry]:
    """An entry for each scene, and for each file in the files and folders, that has all of `tags`.

    A damaged file is still expected, so that it cannot drop out of a mean unnoticed.
    """
    entries: list[Entry] = []
    files: set[Path] = set()
    problems: list[InputError] = []
    for source in [sources] if isinstance(sources, Source) else sources:
        if isinstance(source, Entry):
            entries.append(source)
        elif isinstance(source, Scene):
            validate(source)
            entries.append(_entry(source, source.name, source.tags, source.provenance, scene_hash(source)))
        elif isinstance(source, str | os.PathLike):
            for file in scene_files(source):
                if file.resolve() not in files:
                    files.add(file.resolve())
                    entries.append(_peek(file.absolute(), problems))
        else:
            raise InputError(f"scenes are Scenes, files or folders, not {type(source).__name__}")
    if problems and len(problems) == len(entries):
        raise problems[0]
    return _named_apart(_tagged(entries, set(tags)))


def shard_of(entries: Sequence[Entry], shard: tuple[int, int]) -> Sequence[Entry]:
    """Of the shard `(i, n)`: every nth entry from the ith on, counting from 1."""
    index, count = shard
    if not 1 <= index <= count:
        raise InputError(f"there is no shard {index}/{count}: shards count from 1/N to N/N")
    if count > len(entries):
        raise InputError(f"{len(entries)} scenes cannot fill {count} shards")
    return entries[index - 1 :: count]


def _entry(
    source: Scene | Path, name: str, tags: tuple[str, ...], provenance: Mapping[str, Any], digest: str
) -> Entry:
    return Entry(name, source, digest, tags, benchmark_number(provenance))


def _peek(file: Path, problems: list[InputError]) -> Entry:
    try:
        return _entry(file, *peek_scene(file))
    except InputError as error:
        problems.append(error)
        return Entry(file.name[: -len(SUFFIX)] if file.name.lower().endswith(SUFFIX) else file.name, file)


def _tagged(entries: Sequence[Entry], wanted: set[str]) -> list[Entry]:
    if wanted and not any(wanted <= set(entry.tags) for entry in entries):
        known = sorted({tag for entry in entries for tag in entry.tags})
        raise InputError(f"no scene has the tags {sorted(wanted)}; these scenes have {known}")
    return [entry for entry in entries if entry.hash is None or wanted <= set(entry.tags)]


def _named_apart(entries: list[Entry]) -> list[Entry]:
    for name, count in Counter(entry.name for entry in entries).items():
        if count > 1:
            files = [str(e.source) for e in entries if e.name == name and isinstance(e.source, Path)]
            where = f" ({', '.join(files[:2])})" if files else ""
            raise InputError(f"two scenes are named {name!r}{where}: results need a different name for each")
    return entries
