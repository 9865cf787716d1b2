"""One run from its roster to its tables: what is left to do, who does it, and where it is kept."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from odyssey_jax.engine.failures import name_of
from odyssey_jax.runner.cluster import Cluster
from odyssey_jax.runner.episodes import Task
from odyssey_jax.runner.machine import Job, Machine
from odyssey_jax.runner.manifest import Listed, Manifest
from odyssey_jax.runner.records import Key, Record
from odyssey_jax.runner.results import Results
from odyssey_jax.runner.roster import Entry
from odyssey_jax.runner.store import tabulate, writing

_log = logging.getLogger(__name__)
_SAMPLES = 8  # scenes that are tried in order to trace the planner once
_TRACEBACKS = 3  # different ones that are shown; a results folder has them all


def run_campaign(
    job: Job,
    entries: Sequence[Entry],
    *,
    out: Path | None,
    shard: tuple[int, int],
    ray: str | None,
    progress: bool,
) -> Results:
    """Drive the episodes of a shard that `out` does not have yet."""
    with contextlib.closing(Machine(job) if ray is None else Cluster(job, ray)) as runner:
        compared = out is not None or ray is not None  # with a later run, or among workers
        samples = [entry for entry in entries if entry.hash][:_SAMPLES] if compared else None
        manifest = Manifest(
            name_of(job.planner), runner.describe(samples), tuple(map(Listed.of, entries)), shard
        )

        if out is None:
            found: dict[Key, Record] = {}
            tasks = _tasks(manifest, entries, found)
            _collect(runner.run(tasks), lambda record: found.update({record.key: record}), tasks, progress)
            return tabulate(manifest, found, {key: record.drive for key, record in found.items()}.get)

        with writing(out, manifest) as store:
            tasks = _tasks(store.manifest, entries, store.records)
            try:
                _collect(runner.run(tasks), store.add, tasks, progress)
                return store.write_tables()
            except BaseException:
                if saved := sum(record.settled for record in store.records.values()):
                    total = len(manifest.episodes)
                    _log.warning(f"{saved} of {total} episodes are saved in {out}. Run again to resume.")
                    with contextlib.suppress(OSError):  # the disk may be full
                        store.write_tables()
                raise


def _tasks(manifest: Manifest, entries: Sequence[Entry], found: Mapping[Key, Record]) -> list[Task]:
    """What has no settled record. The manifest may know the name of a file that can no longer be read."""
    settled, tasks = {key for key, record in found.items() if record.settled}, []
    index, count = manifest.shard
    for listed, entry in zip(manifest.expected, entries[index - 1 :: count], strict=True):
        if reacts := tuple(r for r in manifest.configuration["traffic"] if (listed.name, r) not in settled):
            tasks.append(Task(entry if entry.hash else Entry(listed.name, entry.source), reacts))
    return tasks


def _collect(
    ending: Iterator[Record], keep: Callable[[Record], None], tasks: Sequence[Task], progress: bool
) -> None:
    console, shown = Console(stderr=True), set[str]()
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    bar = Progress(*columns, console=console, transient=True, disable=not (progress and console.is_terminal))
    with bar, contextlib.closing(ending):  # type: ignore[type-var]
        driving = bar.add_task("Driving", total=sum(len(task.reacts) for task in tasks))
        for record in ending:
            keep(record)
            bar.advance(driving)
            if record.traceback and record.traceback not in shown and len(shown) < _TRACEBACKS:
                shown.add(record.traceback)
                _log.warning("%s (%s): %s\n%s", *record.key, record.row["status"], record.traceback.rstrip())
