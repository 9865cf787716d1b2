"""How a run fared with its hazards, from the events that it stored."""

import pandas as pd

from odyssey_jax.scoring.hazards import AVOIDED, COLLISION, CONTACT, HAZARD, OUTCOMES


def encounters(events: pd.DataFrame) -> pd.DataFrame:
    """A row for each hazard of each episode."""
    rows = events[events["rule"] == HAZARD].reset_index(drop=True)
    parts = [detail.rpartition(", ") for detail in rows["detail"]]
    table = rows[["scene", "react"]].assign(
        hazard=pd.Series([part[0] for part in parts], dtype=str),
        actor=rows["other"],
        time_s=rows["time_s"],
        outcome=pd.Series([part[2] for part in parts], dtype=str),
    )
    touched = table["outcome"].isin([COLLISION, CONTACT])
    return table.assign(
        impact_mps=rows["measured"].where(touched), clearance_m=rows["measured"].mask(touched, 0)
    )


def by_hazard(events: pd.DataFrame) -> pd.DataFrame:
    """By hazard and traffic mode: the count of each outcome, the share `avoided_pct`, and the mean impact."""
    table = encounters(events)
    counts = {outcome: table["outcome"] == outcome for outcome in OUTCOMES}
    groups = table.assign(**counts).groupby(["hazard", "react"])
    summed = groups[list(OUTCOMES)].sum()
    return summed.assign(avoided_pct=100 * groups[AVOIDED].mean(), impact_mps=groups["impact_mps"].mean())
