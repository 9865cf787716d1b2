"""What a run is: everything that decides its rows, as JSON."""

import dataclasses
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from odyssey_jax.errors import InputError
from odyssey_jax.runner.records import Key
from odyssey_jax.runner.roster import Entry

# Every later release reads this format. Readers skip keys that they do not know, so adding one needs no
# new version.
FORMAT_VERSION = 1
BENCHMARK_SCENES = frozenset(range(1, 101))
BENCHMARK_TRAFFIC = {"nr": "NR", "r": "R"}  # and how the official file names spell each
_PERCEPTION = {"cameras": "cameras", "actors": "true boxes"}  # by the planner's input


class Listed(NamedTuple):
    """One expected scene."""

    name: str
    hash: str | None  # None while its file cannot be read
    benchmark_scene: int | None
    file: str | None  # where it was; nothing depends on its still being there
    tags: tuple[str, ...] = ()

    @classmethod
    def of(cls, entry: Entry) -> "Listed":
        """What is written down of an entry."""
        file = str(entry.source) if isinstance(entry.source, Path) else None
        return cls(entry.name, entry.hash, entry.benchmark_scene, file, entry.tags)

    @classmethod
    def read(cls, data: dict[str, Any]) -> "Listed":
        """From its JSON, which need not have tags."""
        return cls(
            data["name"], data["hash"], data["benchmark_scene"], data["file"], tuple(data.get("tags", ()))
        )


@dataclass(frozen=True)
class Manifest:
    """`scenes` are those of the whole run, also in a shard."""

    agent: str
    configuration: dict[str, Any]
    scenes: tuple[Listed, ...]
    shard: tuple[int, int] = (1, 1)  # the first of how many

    @property
    def expected(self) -> tuple[Listed, ...]:
        """The scenes of this shard."""
        return self.scenes[self.shard[0] - 1 :: self.shard[1]]

    @property
    def episodes(self) -> list[Key]:
        """The episodes of this shard, in the order of the tables."""
        return [(scene.name, react) for react in self.configuration["traffic"] for scene in self.expected]

    @property
    def official_rules(self) -> bool:
        """Whether rows can be set beside those of the official release."""
        return self.configuration["rules"]["name"] == "official"

    def labels(self, react: str) -> dict[str, Any]:
        """The columns of a sheet that say where it came from."""
        inputs, numbers = self.configuration["inputs"], [scene.benchmark_scene for scene in self.expected]
        whole = len(numbers) == len(BENCHMARK_SCENES) and set(numbers) == BENCHMARK_SCENES
        sensor = self.configuration.get("sensor", {})
        return {
            "agent": self.agent,
            "inputs": " ".join(inputs),
            "perception": " and ".join(seen for name, seen in _PERCEPTION.items() if name in inputs)
            or "none",
            "sensor": sensor.get("name", ""),
            "fixer": sensor.get("fixer", ""),
            "rules": self.configuration["rules"]["name"],
            "benchmark_set": whole and self.official_rules and react in BENCHMARK_TRAFFIC,
            "shard": "" if self.shard[1] == 1 else "{} of {}".format(*self.shard),
        }

    def differences(self, now: "Manifest") -> list[str]:
        """What makes `now` another run. A scene file that was damaged, or has been mended, does not."""
        found = [
            *changes(self.configuration, now.configuration),
            *_scene_changes(self.scenes, now.scenes),
        ]
        if self.shard != now.shard:
            found.append("shard: {}/{}, not {}/{}".format(*self.shard, *now.shard))
        return found

    def completed_by(self, other: "Manifest") -> "Manifest":
        """This manifest, with its unreadable scenes filled in from one of the same run that read them."""
        known = {scene.name for scene in self.scenes if scene.hash}
        found = {scene.name: scene for scene in other.scenes if scene.hash and scene.name not in known}
        by_file = {Path(scene.file).name: name for name, scene in found.items() if scene.file}
        scenes = list(self.scenes)
        for index, scene in enumerate(scenes):
            if not scene.hash and (name := by_file.get(Path(scene.file or "").name)) in found:
                scenes[index] = found.pop(name)
        rest = iter(found.values())  # their files have other names now
        return dataclasses.replace(self, scenes=tuple(s if s.hash else next(rest, s) for s in scenes))

    def to_json(self) -> bytes:
        """The text of `manifest.json`."""
        fields = vars(self) | {"scenes": [scene._asdict() for scene in self.scenes]}
        return json.dumps({"format_version": FORMAT_VERSION, **fields}, indent=1).encode()

    @classmethod
    def read(cls, path: Path) -> "Manifest":
        """The manifest in a file of this release or an earlier one."""
        if not path.is_file():
            raise InputError(f"{path.parent}: this is not a results folder; it has no {path.name}")
        try:
            data = json.loads(path.read_bytes())
            if data["format_version"] <= FORMAT_VERSION:
                scenes = tuple(map(Listed.read, data["scenes"]))
                manifest = cls(data["agent"], data["configuration"], scenes, tuple(data["shard"]))
                manifest.labels(manifest.episodes[0][1])  # it has all that the tables need
                return manifest
        except (LookupError, TypeError, ValueError) as error:
            raise InputError(f"{path}: damaged, or not the manifest of a run ({error!r})") from error
        raise InputError(
            f"{path}: it has results format {data['format_version']}, and this version reads up to "
            f"{FORMAT_VERSION}; upgrade with `pip install -U odyssey-jax`"
        )


def some(names: Sequence[str], *, most: int = 5, separator: str = ", ") -> str:
    """The first few of a list.

    >>> some("abcd", most=2)
    'a, b, and 2 more'
    """
    return separator.join([*names[:most], *([f"and {len(names) - most} more"] if names[most:] else [])])


def changes(was: Any, now: Any, path: str = "") -> Iterator[str]:
    """Where two JSON values differ.

    >>> list(changes({"rules": {"name": "official"}}, {"rules": {"name": "paper"}}))
    ['rules.name: "official", not "paper"']
    """
    if isinstance(was, dict) and isinstance(now, dict) and was.keys() == now.keys():
        for key in was:
            yield from changes(was[key], now[key], f"{path}.{key}" if path else key)
    elif isinstance(was, dict) and isinstance(now, dict):
        yield f"{path}: {some(sorted(was)) or 'nothing'}, not {some(sorted(now)) or 'nothing'}"
    elif was != now:
        yield f"{path}: {json.dumps(was):.80}, not {json.dumps(now):.80}"


def _scene_changes(was: Sequence[Listed], now: Sequence[Listed]) -> Iterator[str]:
    old, new = ({scene.name: scene.hash for scene in scenes if scene.hash} for scenes in (was, now))
    if changed := [name for name in old if name in new and old[name] != new[name]]:
        yield f"scenes with other contents: {some(changed)}"
    if len(was) != len(now):
        yield f"scenes: {len(was)}, not {len(now)}"
    if len(was) != len(now) or len(old | new) > len(was):
        if gone := [name for name in old if name not in new]:
            yield f"scenes left out: {some(gone)}"
        if added := [name for name in new if name not in old]:
            yield f"scenes added: {some(added)}"
