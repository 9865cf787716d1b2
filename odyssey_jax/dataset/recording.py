"""Record a data set: what is left to do, driving it, and a file for each episode as it ends."""

import contextlib
import dataclasses
import itertools
import logging
import numbers
import operator
import os
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from odyssey_jax import api
from odyssey_jax.campaign.episodes import episode_key
from odyssey_jax.campaign.loading import Loader, Prepared, ahead
from odyssey_jax.campaign.progress import progress_bar
from odyssey_jax.campaign.redaction import redacted
from odyssey_jax.campaign.scene_list import Entry, Source, list_scenes, shard_of
from odyssey_jax.campaign.stopping import stoppable
from odyssey_jax.dataset import folder
from odyssey_jax.dataset.folder import FORMAT_VERSION, EpisodeKey
from odyssey_jax.dataset.labelling import LabellingPolicy, Sampling
from odyssey_jax.dataset.perturbation import Perturbation
from odyssey_jax.dataset.reading import summary_of
from odyssey_jax.dataset.run import Run, open_run
from odyssey_jax.dataset.samples import worth_keeping
from odyssey_jax.dataset.writing import write_episode
from odyssey_jax.engine.failures import Failure, blaming
from odyssey_jax.engine.pool import EpisodeSpec, Outcome, drive
from odyssey_jax.engine.sensor import Sensor
from odyssey_jax.engine.sensor_choice import Rendering
from odyssey_jax.engine.simulator import is_reactive
from odyssey_jax.episode.tick import as_modes
from odyssey_jax.errors import InputError
from odyssey_jax.inputs.cameras import Cameras
from odyssey_jax.inputs.observation import without_cameras
from odyssey_jax.rules import DT, Rules, as_rules
from odyssey_jax.scene.scorability import UNSCORABLE
from odyssey_jax.world.interfaces import Traffic
from odyssey_jax.world.state import End

_log = logging.getLogger(__name__)

FRONT = Cameras(names=("CAM_L0", "CAM_F0", "CAM_R0"), scale=0.25)
INPUTS = "route", "actors", "bev"
EMPTY = "empty"  # the status of an episode that has no sample to keep
MOST_EPISODES = 10**7
MOST_SECONDS = 3600
_FAILURES_SHOWN = 10
_GOLDEN = (5**0.5 - 1) / 2


@dataclass(eq=False, kw_only=True)
class _Episode(EpisodeSpec):
    episode: EpisodeKey
    entry: Entry


def record(
    scenes: Source | Iterable[Source] | None = None,
    *,
    out: str | os.PathLike,
    teacher: Any = "expert",
    driver: Any = None,
    teacher_share: float = 0.0,
    takeover_m: float | None = None,
    perturbation: Perturbation | None = None,
    drives: int = 1,
    random_starts: bool = False,
    duration_s: float | None = None,
    period_s: float = 0.5,
    thin_waits: int = 1,
    inputs: tuple[str, ...] = INPUTS,
    cameras: Cameras | None = FRONT,
    jpeg_quality: int | None = None,
    sensor: Sensor | Rendering | None = None,
    traffic: str | Traffic | Sequence[str | Traffic] = "nr",
    rules: str | Rules = "official",
    seed: int = 0,
    width: int | None = None,
    shard: tuple[int, int] = (1, 1),
    progress: bool = False,
) -> pd.DataFrame:
    """Drive the scenes, and write a Parquet file of labelled samples for each episode.

    Args:
        scenes: As in `evaluate`, and so are the options from `sensor` on.
        out: The folder. The same call resumes, and one with more scenes or more drives adds to it.
        teacher: The planner whose plans are the labels, as `evaluate` takes one.
        driver: The planner that drives, if that is not the teacher. It sees only its own inputs.
        teacher_share: The share of the time for which the teacher drives in the driver's place.
        takeover_m: The teacher also drives wherever the two plans are this far apart after 2 s.
        perturbation: Bursts that lead the ego off the plan that it follows.
        drives: How many times each scene is driven, each with other chances.
        random_starts: Whether each drive begins at another place along the log.
        duration_s: End each drive after this long.
        period_s: The time between samples.
        thin_waits: Of a wait at a standstill, keep only the two ends and every nth sample.
        inputs: The planners' inputs that become columns, beside the ego's motion and the command.
        cameras: The images to record, or None.
        jpeg_quality: Store them as JPEG of this quality. The default is PNG, which loses nothing.

    Returns:
        A row for each episode: its scene, traffic, drive, status, rows, end and the reason for a failure.
        An episode that fails has no file, and the next call tries it again.
    """
    sampling = Sampling(
        inputs=without_cameras(inputs),
        random_starts=bool(random_starts),
        most_ticks=duration_s if duration_s is None else _ticks(duration_s, "the duration"),
        period_ticks=_ticks(period_s, "the period"),
        thin_waits=_count(thin_waits, "thin_waits"),
        teacher_share=float(teacher_share),
        takeover_m=takeover_m if takeover_m is None else float(takeover_m),
        perturbation=perturbation or Perturbation(share=0.0),
    )
    if driver is None and (teacher_share or takeover_m is not None):
        raise InputError("without a driver the teacher always drives, so it has no share and no takeover")
    modes, out = as_modes(traffic), Path(out)
    entries = list_scenes(api.BUNDLED if scenes is None else scenes)
    if not 1 <= len(entries) * len(modes) * _count(drives, "drives") <= MOST_EPISODES:
        raise InputError(f"a data set has 1 to {MOST_EPISODES:,} episodes: scenes times traffic times drives")
    own = {entry.name: entry for entry in shard_of(entries, shard)}
    keys = [EpisodeKey(name, react, number) for name in own for react in modes for number in range(drives)]
    width = width if width is None else _count(width, "width")
    if drives > 1 and driver is None and not (sampling.perturbation.share or random_starts):
        _log.warning("Nothing is perturbed, so a scene's drives are all alike unless the teacher is random.")

    with contextlib.ExitStack() as stack:
        stack.enter_context(stoppable())
        conditions = modes, as_rules(rules), operator.index(seed)
        run = stack.enter_context(
            open_run(teacher, driver, sampling, *conditions, cameras, jpeg_quality, sensor)
        )
        manifest = stack.enter_context(folder.writing(out, run.manifest(entries, list(own))))
        if manifest.dependencies:
            stack.callback(_note_what_varies, run, manifest, out)
        rows = {key: _complete(key, out) for key in keys if key.file(out).exists()}
        left = [key for key in keys if key not in rows]
        advance = stack.enter_context(progress_bar("Recording", len(left), shown=progress))
        ending, failures = _recorded(run, own, left, out, width or run.width), itertools.count()
        for key, failure in stack.enter_context(contextlib.closing(ending)):  # type: ignore[type-var]
            rows[key] = _complete(key, out) if failure is None else _failed(key, failure)
            advance()
            if failure is not None and next(failures) < _FAILURES_SHOWN:
                _log.warning("%s (%s, drive %d): %s: %s", *key, failure.status, redacted(failure.reason))
    return pd.DataFrame([rows[key] for key in keys])


def _recorded(
    run: Run, entries: Mapping[str, Entry], keys: Sequence[EpisodeKey], out: Path, width: int
) -> Iterator[tuple[EpisodeKey, Failure | None]]:
    """Each episode once its file is written, or with the reason why it has none."""
    policy, refused = run.policy(), deque[tuple[EpisodeKey, Failure]]()
    loader = Loader(run.rules, policy.inputs)

    def load(key: EpisodeKey) -> Prepared | Failure:
        reactive = is_reactive(run.traffic[key.traffic])
        ready = loader.prepared(entries[key.scene], reactive=reactive, with_scene=policy.needs_scenes)
        unscorable = isinstance(ready, Prepared) and ready.legend.unscorable
        return Failure(UNSCORABLE, ready.legend.flaw) if unscorable else ready  # type: ignore[union-attr]

    def episodes() -> Iterator[_Episode]:
        for key, ready in ahead(keys, load):
            if isinstance(ready, Failure):
                refused.append((key, ready))
                continue
            yield _Episode(
                name=f"{key.scene}/{key.traffic}",
                key=episode_key(run.seed, key.scene, f"{key.traffic}/{key.drive}"),
                scene=ready.scene,
                tables=ready.tables,
                react=key.traffic,
                rules=run.rules,
                start=_start(run.seed, key) if run.sampling.random_starts else None,
                episode=key,
                entry=entries[key.scene],
            )

    with contextlib.ExitStack() as stack:
        for planner in run.planners.values():
            stack.enter_context(blaming(planner))
        for spec, outcome in drive(policy, episodes(), run.traffic, width):
            while refused:
                yield refused.popleft()
            yield spec.episode, _written(run, policy, spec, outcome, out)
    yield from refused


def _written(
    run: Run, policy: LabellingPolicy, spec: _Episode, outcome: Outcome, out: Path
) -> Failure | None:
    driven = policy.drives.pop(spec, None)
    if isinstance(outcome, Failure):
        return outcome
    end, steps = End(int(outcome.trace.end)), int(outcome.trace.steps)
    if driven is None or (end == End.MODEL_FAIL and not driven.timed_out):
        absurd = Failure("model_fail", f"a plan at tick {steps} is not finite, or absurdly large")
        return spec.failure or absurd
    clearance_m = np.asarray(outcome.trace.clearance_m)
    if not (samples := worth_keeping(driven.samples, clearance_m, run.sampling.thin_waits)):
        return Failure(EMPTY, f"it ended at tick {steps}, with no sample to keep")
    about = {"format_version": FORMAT_VERSION, "end": "duration" if driven.timed_out else end.name.lower()}
    about |= {"plan_dt": float(run.planners["teacher"].plan_dt)}
    try:
        scene, key = spec.scene or spec.entry.load(), spec.episode
        write_episode(key.file(out), scene, samples, run.images, episode=key._asdict(), about=about)
    except InputError as error:
        return Failure("input_missing", str(error))
    except OSError:  # a full disk would fail all the others too
        raise
    except Exception as error:
        return Failure.of("infra_fail", error)
    return None


def _start(seed: int, key: EpisodeKey) -> float:
    """Steps of the golden ratio spread a scene's drives evenly over its log, however many there are."""
    first = episode_key(seed, key.scene, key.traffic)[0] / 2**32
    return float(first + key.drive * _GOLDEN) % 1


def _complete(key: EpisodeKey, out: Path) -> dict[str, Any]:
    return key._asdict() | {"status": "complete", **summary_of(key.file(out)), "reason": ""}


def _failed(key: EpisodeKey, failure: Failure) -> dict[str, Any]:
    reason = redacted(failure.reason)
    return key._asdict() | {"status": failure.status, "rows": 0, "end": "", "reason": reason}


def _note_what_varies(run: Run, manifest: folder.Manifest, out: Path) -> None:
    """An attribute that driving changes is state, which the same object may bring to the next call."""
    with contextlib.suppress(OSError):  # the disk may be full
        dataclasses.replace(manifest, dependencies=manifest.dependencies.after(run.dependencies())).write(out)


def _ticks(seconds: float, what: str) -> int:
    if not (DT <= seconds <= MOST_SECONDS and abs(seconds / DT - round(seconds / DT)) < 1e-6):
        raise InputError(f"{what} is a multiple of {DT} s, from that to {MOST_SECONDS:,} s, not {seconds}")
    return round(seconds / DT)


def _count(value: int, name: str) -> int:
    if not isinstance(value, numbers.Integral) or value < 1:
        raise InputError(f"{name} is a whole number of at least 1, not {value!r}")
    return int(value)
