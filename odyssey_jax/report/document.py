"""The report of one run, or of several side by side."""

from collections.abc import Iterator, Mapping, Sequence
from html import escape
from pathlib import Path

import pandas as pd

from odyssey_jax.campaign.results import counted, left_out, score_label
from odyssey_jax.errors import InputError
from odyssey_jax.files import write_file
from odyssey_jax.report import breakdown, comparison, hazards, page, tables
from odyssey_jax.report.listing import Listing, ranking
from odyssey_jax.report.run_reader import RunReader
from odyssey_jax.report.tables import card, text

SMALL_RUN, PLAYERS = 32, 16  # by default, all episodes of a small run can be played, and so many of another

_CLICKING = "Small numbers count the episodes, and a click on a name lists them."


def write_report(readers: Sequence[RunReader], path: Path, players: int | None) -> None:
    """The first run is the baseline of the others. Up to `players` episodes can be played."""
    if players is not None and players < 0:
        raise InputError(f"players is a number of episodes, not {players}")
    check_suffix(path, (".html", ".htm"))
    runs = dict(zip(labels(readers), readers, strict=True))
    episodes = {
        label: reader.tables.runs.assign(
            hash=lambda t, a=reader: [a.listed[name].hash for name in t["scene"]]
        )
        for label, reader in runs.items()
    }
    base, *others = runs
    pairs = {label: comparison.paired(episodes[base], episodes[label]) for label in others}
    if apart := [label for label in others if pairs[label].empty]:
        raise InputError(f"{base} and {apart[0]} have finished no episode of the same scene and traffic")

    ranked = ranking(episodes, pairs)
    if players is None:
        players = len(ranked) if max(map(len, episodes.values())) <= SMALL_RUN else PLAYERS * len(runs)
    listing = Listing.of(runs, ranked, players)
    differences = {label: comparison.differences(table) for label, table in pairs.items()}

    title = " vs ".join(runs)
    main = [
        f"<main><header>{text(title, 'h1')}",
        *(text(line, "p", "quiet") for line in _provenance(runs)),
        "</header>",
        *(text(notice, "p", "notice") for notice in _notices(runs, pairs)),
        _points_lost(runs),
        _verdicts(base, differences),
        _by_hazard(runs),
        page.episodes(listing.caption),
        page.player(),
        *_sheets(runs, differences),
        _by_tag(runs),
        "</main>",
    ]
    write_file(path, page.page(title, "".join(main), listing.data, listing.playables))


def labels(readers: Sequence[RunReader]) -> list[str]:
    """What tells the runs apart: their planners, or else their folders, or else numbers."""
    agents = [reader.run.manifest.agent for reader in readers]
    for names in agents, [reader.run.folder.name if reader.run.folder else "" for reader in readers]:
        if all(names) and len(set(names)) == len(names):
            return names
    return [f"{agent} ({number})" for number, agent in enumerate(agents, 1)]


def check_suffix(path: Path, suffixes: Sequence[str]) -> None:
    """Refuse a file of another kind, which may well be one of the run's own."""
    if path.suffix.lower() not in suffixes:
        raise InputError(f"{path}: the name must end in {' or '.join(suffixes)}")
    if path.is_dir():
        raise InputError(f"{path}: this is a folder, not a file")


def facts(label: str, reader: RunReader) -> list[str]:
    """Where a sheet came from."""
    sheet, manifest = reader.tables.summary.iloc[0], reader.run.manifest
    found = [
        manifest.agent if label != manifest.agent else "",
        f"{len(manifest.expected):,} scene{'s' * (len(manifest.expected) > 1)}",
        "the benchmark's set" if reader.tables.summary["benchmark_set"].all() else "not the benchmark's set",
        f"shard {sheet['shard']}" if sheet["shard"] else "",
        f"{sheet['rules']} rules",
        f"inputs: {sheet['inputs'] or 'none'}",
        f"perception: {sheet['perception']}",
        sheet["sensor"],
        f"refiner: {sheet['fixer']}" if sheet["fixer"] else "",
        f"seed {manifest.configuration['seed']}",
    ]
    return list(filter(None, found))


def _provenance(runs: Mapping[str, RunReader]) -> Iterator[str]:
    """A line with the facts that all the runs share, and one for each run that has more."""
    found = {label: facts(label, reader) for label, reader in runs.items()}
    shared = [fact for fact in next(iter(found.values())) if all(fact in one for one in found.values())]
    yield " · ".join(shared)
    for label, one in found.items():
        if own := [fact for fact in one if fact not in shared]:
            yield f"{label}: {' · '.join(own)}"


def left_out_notes(runs: Sequence[pd.DataFrame]) -> str:
    """The scenes that the sheets of these runs leave out, as HTML."""
    notes = dict.fromkeys(note for table in runs for note in left_out(table))
    return "".join(text(note, "p", "quiet") for note in notes)


def _notices(runs: Mapping[str, RunReader], pairs: Mapping[str, pd.DataFrame]) -> Iterator[str]:
    """What would make a reader misjudge the numbers."""
    (base, first), *others = ((label, reader.tables) for label, reader in runs.items())
    for label, results in (base, first), *others:
        if not results.summary["final"].all():
            yield f"The sheet of {label} is not final: it counts episodes without a score as 0."
    for label, results in others:
        for column in "rules", "perception":
            if (theirs := results.summary[column][0]) != (ours := first.summary[column][0]):
                yield f"Scores do not compare across {column}: {base} has {ours}, and {label} {theirs}."
        models, other_models = (runs[one].run.manifest.configuration["traffic"] for one in (base, label))
        for react, model in models.items():
            if other_models.get(react, model) != model:
                yield f"The traffic {react} has other settings in {label} than in {base}."
        if len(pairs[label]) < (most := max(len(counted(first.runs)), len(counted(results.runs)))):
            yield (
                f"Only {len(pairs[label])} of {most} episodes of {base} and {label} are paired. "
                "The others are unfinished, or differ in scene or traffic."
            )


def _summaries(runs: Mapping[str, RunReader]) -> tables.Runs:
    return {label: reader.tables.summary for label, reader in runs.items()}


def _points_lost(runs: Mapping[str, RunReader]) -> str:
    lost = {label: breakdown.by_penalty(one.tables.runs, one.tables.events) for label, one in runs.items()}
    caption = _CLICKING if any(map(len, lost.values())) else "No point was lost."
    return card(
        "penalties", "The score, and what cost points", tables.points_lost(_summaries(runs), lost), caption
    )


def _verdicts(base: str, differences: tables.Runs) -> str:
    verdicts = [
        comparison.verdict(row, label, base)
        for label, table in differences.items()
        for row in table[table["metric"] == "RouteDS"].itertuples()
    ]
    items = "".join(f"<li>{text(answer, 'b', tone)} {escape(why)}</li>" for answer, tone, why in verdicts)
    return items and card("verdicts", "Is the difference certain?", f"<ul>{items}</ul>")


def _sheets(runs: Mapping[str, RunReader], differences: tables.Runs) -> Iterator[str]:
    formula = " \N{MULTIPLICATION SIGN} ".join(["RouteDS = 100", *comparison.METRICS[1:]])
    notes = left_out_notes([reader.tables.runs for reader in runs.values()])
    yield card("sheet", "Sheet", tables.sheet(_summaries(runs)) + notes, f"{formula}, for each episode.")
    if differences:
        yield card(
            "differences",
            f"Differences from {next(iter(runs))}",
            tables.differences(_summaries(runs), differences),
            "The mean over pairs of the same scene, and its 95% bootstrap interval. "
            f"Bold marks an interval that excludes 0, if at least {comparison.MIN_DIFFERING} pairs differ.",
        )


def _by_hazard(runs: Mapping[str, RunReader]) -> str:
    met = {label: hazards.by_hazard(reader.tables.events) for label, reader in runs.items()}
    if not any(map(len, met.values())):
        return ""
    caption = (
        "A collision is charged to the ego, and a contact is not. The impact is the mean, over both, of the "
        "relative speed at the first touch. A click on a name lists the episodes."
    )
    return card("hazards", "Hazards avoided, in %", tables.by_hazard(_summaries(runs), met), caption)


def _by_tag(runs: Mapping[str, RunReader]) -> str:
    tagged = {
        label: breakdown.by_tag(reader.tables.runs, {name: one.tags for name, one in reader.listed.items()})
        for label, reader in runs.items()
    }
    if not any(map(len, tagged.values())):
        return ""
    content = tables.by_tag(_summaries(runs), tagged)
    return card(
        "tags",
        f"{score_label(pd.concat(_summaries(runs)))}, by tag",
        content,
        f"A scene may have several tags. {_CLICKING}",
    )
