"""One run from its scene list to its tables: what is left to do, who does it, and where it is kept."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Iterator, Sequence, Set
from pathlib import Path

from odyssey_jax.campaign.episodes import Task
from odyssey_jax.campaign.identity.manifest import Listed, Manifest
from odyssey_jax.campaign.local_runner import LocalRunner, RunConfig
from odyssey_jax.campaign.progress import progress_bar
from odyssey_jax.campaign.ray_runner import RayRunner
from odyssey_jax.campaign.records import Key, Record
from odyssey_jax.campaign.resuming import check_kept_episodes
from odyssey_jax.campaign.scene_list import Entry
from odyssey_jax.campaign.stopping import saving, stoppable
from odyssey_jax.campaign.store import Run, Store, writing
from odyssey_jax.engine.failures import name_of
from odyssey_jax.episode.cache import keep_bytes, stored_bytes
from odyssey_jax.errors import InputError
from odyssey_jax.scene.file import is_as_published

_log = logging.getLogger(__name__)
_TRACEBACKS = 3  # different ones that are shown; a results folder has them all


def run_campaign(
    config: RunConfig,
    entries: Sequence[Entry],
    *,
    out: Path | None,
    shard: tuple[int, int],
    ray: str | None,
    progress: bool,
    retry_failed: bool = False,
    record: bool = False,
) -> Run:
    """Drive the episodes of a shard that `out` does not have yet."""
    with contextlib.ExitStack() as stack:
        if out is not None:
            stack.enter_context(stoppable())
        runner = stack.enter_context(
            contextlib.closing(LocalRunner(config) if ray is None else RayRunner(config, ray))
        )
        manifest = _manifest(runner, config, entries, shard, compared=out is not None or ray is not None)
        if record:  # it decides no drive, but a folder has recordings of all its episodes or of none
            manifest = dataclasses.replace(manifest, configuration=manifest.configuration | {"record": True})

        if out is None:
            run, tasks = Run(manifest), _tasks(manifest, entries, set())
            _collect(runner.run(tasks), run.add, tasks, progress)
            return run

        check = functools.partial(check_kept_episodes, runner, manifest, entries)
        store = stack.enter_context(writing(out, manifest, retry_failed=retry_failed, check=check))
        kept = {key for key, record in store.records.items() if record.stands(retry_failed=retry_failed)}
        tasks = _tasks(store.manifest, entries, kept)
        if record:
            tasks = [_recorded(task, store) for task in tasks]
        if manifest.dependencies:
            stack.callback(_note_what_varies, runner, manifest, store)
        with saving(functools.partial(_save_tables, store)):
            if manifest.dependencies and shard[1] > 1 and not store.manifest.prefixes:
                store.amend(prefixes=runner.prefixes(entries))
            _collect(runner.run(tasks), store.add, tasks, progress)
            store.write_tables()
        if failures := sum(store.records[key].row["status"] == "model_fail" for key in kept):
            _log.warning(
                f"Failures of an earlier run are kept ({failures}). If the planner is mended, "
                "--retry-failed (retry_failed=True) drives them again."
            )
        return store


def _manifest(
    runner: LocalRunner | RayRunner,
    config: RunConfig,
    entries: Sequence[Entry],
    shard: tuple[int, int],
    *,
    compared: bool,
) -> Manifest:
    """Hashing takes time, so it is only for a run that is `compared` with a later one or among workers."""
    configuration = runner.describe([entry for entry in entries if entry.hash] if compared else None)
    if limited := {entry.name: list(entry.traffic) for entry in entries if entry.traffic is not None}:
        configuration = configuration | {"traffic_by_scene": limited}
    manifest = Manifest(name_of(config.planner), configuration, tuple(map(Listed.of, entries)), shard)
    if not manifest.episodes:
        raise InputError(f"none of these scenes is driven in the traffic {', '.join(config.traffic)}")
    own = [entry for entry in entries[shard[0] - 1 :: shard[1]] if entry.hash]
    if compared or manifest.has_benchmark_scenes:
        manifest = dataclasses.replace(
            manifest,
            dependencies=runner.dependencies() if compared else manifest.dependencies,
            sensor_files=runner.sensor_files([entry.name for entry in own]),
            published=tuple(sorted(entry.name for entry in own if _is_published(entry))),
        )
    if manifest.has_benchmark_scenes and (departures := manifest.departures_from_benchmark()):
        _log.warning("This is not the benchmark's set: %s.", "; ".join(departures))
    return manifest


def _is_published(entry: Entry) -> bool:
    """The answer takes loading the scene, so it is kept."""
    if entry.benchmark_scene is None or (note := entry.fingerprint()) is None:
        return False
    if stored_bytes("notes", f"{note} is sealed"):
        return True
    with contextlib.suppress(InputError):
        if is_as_published(entry.load()):
            keep_bytes("notes", f"{note} is sealed", b"yes")
            return True
    return False


def _note_what_varies(runner: LocalRunner | RayRunner, manifest: Manifest, store: Store) -> None:
    """An attribute that driving changes is state, which the same object may bring to the next run."""
    if (learnt := manifest.dependencies.after(runner.dependencies())).varying:
        with contextlib.suppress(OSError):  # the disk may be full
            store.amend(dependencies=store.manifest.dependencies.joined(learnt))


def _save_tables(store: Store) -> None:
    """After an interruption or an error."""
    if saved := sum(record.settled for record in store.records.values()):
        total = len(store.manifest.episodes)
        _log.warning(f"{saved} of {total} episodes are saved in {store.folder}. Run again to resume.")
    with contextlib.suppress(OSError):
        store.write_tables()


def _tasks(manifest: Manifest, entries: Sequence[Entry], kept: Set[Key]) -> list[Task]:
    """All that is not `kept`. The manifest may know the name of a file that can no longer be read."""
    (index, count), tasks, left = manifest.shard, [], set(manifest.episodes) - kept
    for listed, entry in zip(manifest.expected, entries[index - 1 :: count], strict=True):
        if reacts := tuple(r for r in manifest.configuration["traffic"] if (listed.name, r) in left):
            tasks.append(Task(entry if entry.hash else Entry(listed.name, entry.source), reacts))
    return tasks


def _recorded(task: Task, store: Store) -> Task:
    return task._replace(
        recordings={react: store.recording((task.entry.name, react)) for react in task.reacts}
    )


def _collect(
    ending: Iterator[Record], keep: Callable[[Record], None], tasks: Sequence[Task], progress: bool
) -> None:
    bar, shown = progress_bar("Driving", sum(len(task.reacts) for task in tasks), shown=progress), set[str]()
    with bar as advance, contextlib.closing(ending):  # type: ignore[type-var]
        for record in ending:
            keep(record)
            advance()
            if record.traceback and record.traceback not in shown and len(shown) < _TRACEBACKS:
                shown.add(record.traceback)
                _log.warning("%s (%s): %s\n%s", *record.key, record.row["status"], record.traceback.rstrip())
