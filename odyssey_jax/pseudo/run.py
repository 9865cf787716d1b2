"""One planner through a schedule, and the files that this leaves."""

import json
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from odyssey_jax.errors import InputError
from odyssey_jax.files import replacing
from odyssey_jax.pseudo import stages
from odyssey_jax.pseudo.asking import Asker
from odyssey_jax.pseudo.metric import EPDMS
from odyssey_jax.pseudo.samples import Sample
from odyssey_jax.pseudo.schedule import Schedule
from odyssey_jax.runner.results import write_csv


class Outcome(NamedTuple):
    """NAVSIM's table, and what it has no place for."""

    table: pd.DataFrame
    weights: dict[str, dict[str, float]]  # of the Stage-2 samples, by the Stage-1 sample that they follow
    left_out: list[str]  # scenes that gave no sample
    dropped: int = 0  # groups with too few starts

    def save(self, folder: Path, about: dict[str, Any]) -> Path:
        """Write the table, named for the time as in NAVSIM, and the rest beside it. Nothing is replaced."""
        while True:
            path = folder / time.strftime("%Y.%m.%d.%H.%M.%S.csv")
            try:
                path.touch(exist_ok=False)
                break
            except FileExistsError:
                time.sleep(0.2)
        write_csv(self.table.rename_axis("").reset_index(), path)
        rest = {"left_out": self.left_out, "dropped_groups": self.dropped, "weights": self.weights}
        with replacing(path.with_suffix(".json")) as file:
            file.write(json.dumps(about | rest, indent=1).encode())
        return path


def run(schedule: Schedule, asker: Asker, parts: Iterable[Any]) -> Outcome:
    """Ask and score. `parts` are those of the schedule, which a progress bar may have wrapped."""
    return (_two_stages if schedule.stages == 2 else _one_stage)(schedule, asker, parts)


def _one_stage(schedule: Schedule, asker: Asker, parts: Iterable[Any]) -> Outcome:
    rows: dict[str, dict[str, float]] = {}
    last: tuple[Sample, stages.Drafts] | None = None
    left_out = []
    for entry in parts:
        before = len(rows)
        for sample in schedule.samples(entry):
            drafts = asker.ask(sample)
            earlier = (
                last if schedule.metric == EPDMS and last and schedule.follows(sample, last[0]) else None
            )
            scores = stages.score_sample(sample, drafts, schedule.metric, schedule.traffic, earlier)
            rows[sample.token], last = {name: values[0] for name, values in scores.items()}, (sample, drafts)
        left_out += [entry.name] * (len(rows) == before)
    if not rows:
        raise InputError("no scene is long enough: EPDMS takes 5.6 s of log, and PDMS 6.6 s")
    return Outcome(stages.one_stage_table(rows, schedule.metric), {}, left_out)


def _two_stages(schedule: Schedule, asker: Asker, parts: Iterable[Any]) -> Outcome:
    groups: list[stages.Scored] = []
    tokens, weights, left_out, dropped = [], {}, [], 0
    for part in parts:
        before = len(groups)
        for group in schedule.groups(part):
            if not group:
                dropped += 1
                continue
            scored = stages.score_group(group, {one.token: asker.ask(one) for pair in group for one in pair})
            groups.append(stages.Scored(scored.first[0], scored.second[0], scored.ends[0], scored.starts))
            tokens.append([[sample.token for sample in pair] for pair in group])
            for (first, *second), values in zip(
                zip(*tokens[-1], strict=True), groups[-1].weights(), strict=True
            ):
                if np.isfinite(values).all():
                    weights[first] = dict(zip(second, values.tolist(), strict=True))
        if len(groups) == before:
            left_out.append(part.name)
    if not groups:
        raise InputError(
            f"no scene has a Stage 2, which takes 10.1 s and 5 lawful starts ({dropped} groups had fewer): "
            "choose --stages 1, or a smaller --every"
        )
    return Outcome(stages.two_stage_table(tokens, groups), weights, left_out, dropped)
