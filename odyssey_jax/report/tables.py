"""The tables of a report that need no script, as HTML. All text is escaped here."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from html import escape

import pandas as pd

from odyssey_jax.campaign.results import score_label
from odyssey_jax.report import terms
from odyssey_jax.report.comparison import METRICS
from odyssey_jax.scoring import score
from odyssey_jax.scoring.hazards import AVOIDED, OUTCOMES
from odyssey_jax.scoring.route import completion

SHEET = {"RouteDS": 1, "SDC": 1, "RC": 3, "PLCA": 1, "PLCS": 1, "Eff.": 1, "Comf.": 1}  # and their decimals
FACTORS = {name: 3 for name in score.FACTORS if name not in completion.RULE.factors}  # RC and SDC are above

Runs = Mapping[str, pd.DataFrame]  # a table for each run's label
Column = tuple[str, str]  # a run's label and a traffic mode


def text(value: object, tag: str = "td", kind: str = "") -> str:
    """An element that holds text.

    >>> text("<script>", "p", "quiet")
    '<p class="quiet">&lt;script&gt;</p>'
    """
    return f'<{tag} class="{kind}">{escape(str(value))}</{tag}>'


def number(value: float, digits: int, sign: str = "") -> str:
    """A dash stands for a blank, and 0 has no sign.

    >>> [number(value, 1, "+") for value in (2, -0.01, -3)]
    ['+2.0', '0.0', '-3.0']
    """
    if math.isnan(value):
        return "\N{EN DASH}"
    return f"{value:{sign if round(value, digits) else ''}z.{digits}f}"


def card(name: str, title: str, content: str, caption: str = "") -> str:
    """A section of the page."""
    content = text(title, "h2") + content + (caption and text(caption, "p", "quiet"))
    return f'<section id="{name}" class="card">{content}</section>'


def wide_sheet(summary: pd.DataFrame) -> str:
    """A notebook's form of the sheet, with a row for each traffic mode."""
    columns = SHEET | FACTORS
    heads = (
        f'<th title="{escape(terms.METRICS.get(name, ""))}">{_label(name, summary)}</th>' for name in columns
    )
    rows = (
        [text(row["react"]), *(text(number(row[name], n)) for name, n in columns.items()), _complete(row)]
        for row in summary.to_dict("records")
    )
    return _table([["<th>traffic</th>", *heads, "<th>complete</th>"]], rows)


def sheet(summaries: Runs) -> str:
    """A row for each aggregate, with its meaning."""
    sheets = _sheets(summaries)
    rows = [
        [
            _metric(name, summaries),
            *(text(number(one[name], digits), kind="number") for one in sheets.values()),
        ]
        for name, digits in (SHEET | FACTORS).items()
    ]
    rows.append([_head("complete", "episodes with a score"), *map(_complete, sheets.values())])
    return _by_run(list(sheets), rows, named=len(summaries) > 1, kind="number")


def differences(summaries: Runs, compared: Runs) -> str:
    """A row for each metric, from `comparison.differences` of each other run."""
    found = {
        (label, row.react, row.metric): row for label, one in compared.items() for row in one.itertuples()
    }
    columns = list(dict.fromkeys(key[:2] for key in found))

    def cell(column: Column, name: str) -> str:
        row, digits = found.get((*column, name)), 1 if name == "RouteDS" else 3
        if row is None:
            return text(number(math.nan, 0), kind="number")
        tone = ("better" if row.difference > 0 else "worse") if row.certain else ""
        span = f"{number(row.low, digits, '+')} to {number(row.high, digits, '+')}"
        mean = text(number(row.difference, digits, "+"), "b" if tone else "span", tone)
        below = "same" if not row.better + row.worse else "too few pairs" if math.isnan(row.low) else span
        return f'<td class="number">{mean}{text(below, "small", "interval")}</td>'

    rows = ([_metric(name, summaries), *(cell(column, name) for column in columns)] for name in METRICS)
    return _by_run(columns, rows, named=True, kind="number")


def points_lost(summaries: Runs, lost: Runs) -> str:
    """RouteDS, and under it a row for each penalty of `breakdown.by_penalty`, the costliest first."""
    sheets = _sheets(summaries)
    scores = (f"<td>{text(number(one['RouteDS'], 1), 'b', 'headline')}</td>" for one in sheets.values())
    rows = [[_metric("RouteDS", summaries), *scores], *_bars(lost, "penalty", list(sheets))]
    return _by_run(list(sheets), rows, named=len(summaries) > 1, kind="bars")


def by_tag(summaries: Runs, tagged: Runs) -> str:
    """A row for each tag of `breakdown.by_tag`, the worst first."""
    columns = list(_sheets(summaries))
    return _by_run(columns, _bars(tagged, "tag", columns), named=len(summaries) > 1, kind="bars")


def by_hazard(summaries: Runs, met: Runs) -> str:
    """A row for each hazard of `hazards.by_hazard`, the worst first."""
    columns, table = list(_sheets(summaries)), pd.concat(met, names=["run"])

    def cell(name: str, run: str, react: str) -> str:
        if (run, name, react) not in table.index:
            return text(number(math.nan, 0))
        row = table.loc[run, name, react]
        notes = [
            f"{outcome}: {row[outcome]:.0f}" for outcome in OUTCOMES if outcome != AVOIDED and row[outcome]
        ]
        notes += [f"impact: {row['impact_mps']:.1f} m/s"] * (not math.isnan(row["impact_mps"]))
        bar = _bar(row["avoided_pct"], row["avoided_pct"], "accent", row[list(OUTCOMES)].sum())
        return f"<td>{bar}{text(' · '.join(notes), 'small', 'outcomes')}</td>"

    rows = (
        [f'<th scope="row">{_button("tag", name)}</th>', *(cell(name, *column) for column in columns)]
        for name in table["avoided_pct"].groupby(level=1).mean().sort_values(kind="stable").index
    )
    return _by_run(columns, rows, named=len(summaries) > 1, kind="bars")


def _button(among: str, name: str) -> str:
    return (
        f'<button data-among="{among}" data-name="{escape(name)}">{escape(name.replace("_", " "))}</button>'
    )


def _bar(value: float, percent: float, tone: str, count: float) -> str:
    figure, style = text(number(value, 1), "span"), f"--tone:var(--{tone});--share:{percent:.0f}%"
    return f'<div class="bar">{figure}<i style="{style}"></i>{text(int(count), "small")}</div>'


def _bars(breakdowns: Runs, among: str, columns: Sequence[Column]) -> Iterable[list[str]]:
    table, lost = pd.concat(breakdowns, names=["run"]), among == "penalty"
    values, counts = (table.iloc[:, column].astype(float) for column in range(2))
    most, tone = (values.max(), "bad") if lost else (100.0, "accent")
    for name in values.groupby(level=1).mean().sort_values(ascending=not lost, kind="stable").index:
        metric = text(terms.EVENTS.get(name, ""), "small") if lost else ""
        cells = [f'<th scope="row">{_button(among, name)}{metric}</th>']
        for run, react in columns:
            value = values.get((run, name, react), 0.0 if lost else math.nan)
            percent, count = 100 * value / most if value > 0 else 0, counts.get((run, name, react), 0)
            cells.append(f"<td>{_bar(-value if lost else value, percent, tone, count)}</td>")
        yield cells


def _sheets(summaries: Runs) -> dict[Column, dict]:
    return {(label, row["react"]): row for label, one in summaries.items() for row in one.to_dict("records")}


def _complete(sheet: Mapping) -> str:
    done = f"{sheet['n_complete']}/{sheet['n_expected']}" + ("" if sheet["final"] else " (not final)")
    return text(done, kind="number" if sheet["final"] else "number costly")


def _head(name: str, meaning: str, scope: str = "row", kind: str = "") -> str:
    return f'<th scope="{scope}" class="{kind}">{text(name, "span")}{text(meaning, "small")}</th>'


def _label(name: str, summary: pd.DataFrame) -> str:
    return score_label(summary) if name == "RouteDS" else name


def _metric(name: str, summaries: Runs) -> str:
    return _head(_label(name, pd.concat(summaries)), terms.METRICS.get(name, ""))


def _by_run(columns: Sequence[Column], rows: Iterable[Iterable[str]], *, named: bool, kind: str) -> str:
    """A table with a column for each run and traffic mode. `kind` is `number` or `bars`."""
    align = "number" if kind == "number" else ""
    runs = (
        f'<th scope="colgroup" colspan="{len(list(modes))}" class="{align}">{escape(label)}</th>'
        for label, modes in itertools.groupby(columns, key=lambda column: column[0])
    )
    modes = (_head(react, terms.TRAFFIC.get(react, ""), "col", align) for _, react in columns)
    heads = [*[["<th>run</th>", *runs]] * named, ["<th>traffic</th>", *modes]]
    return _table(heads, rows, "bars" * (kind == "bars") + " many" * (len(columns) > 2))


def _table(heads: Iterable[Iterable[str]], rows: Iterable[Iterable[str]], kind: str = "") -> str:
    head, body = ("".join(f"<tr>{''.join(cells)}</tr>" for cells in part) for part in (heads, rows))
    return (
        f'<div class="scroll"><table class="{kind}"><thead>{head}</thead><tbody>{body}</tbody></table></div>'
    )
