"""The benchmark's abbreviations in plain words. A name that is not here is shown as it is."""

METRICS = {
    "RouteDS": "route driving score, of 100",
    "RC": "share of the route completed",
    "SDC": "episodes that kept to the route, in %",
    "P_SD": "1 if the ego kept to the route",
    "P_col": "factor for collisions",
    "P_off": "share of the distance that was on the road",
    "P_TL": "factor for red lights",
    "P_PLC": "factor for being in the right lane in time",
    "PLCA": "stop lines met in the right lane, in % of those reached",
    "PLCS": "the same, in % of all stop lines",
    "Eff": "speed, in % of the traffic's",
    "Comf": "1 if the ride stayed within the limits of comfort",
    "Eff.": "median speed, in % of the traffic's",
    "Comf.": "episodes within the limits of comfort, in %",
}
TRAFFIC = {"nr": "replayed", "r": "reactive"}
EVENTS = {  # and the metric that each lowers
    "collision": "P_col",
    "off_road": "P_off",
    "red_light": "P_TL",
    "late_lane_change": "P_PLC",
    "wrong_lane": "P_PLC",
    "off_route": "P_SD",
    "incomplete": "RC",
    "discomfort": "Comf",
    "contact": "",
    "log_ended": "",
    "hazard": "",
}


def traffic(react: str) -> str:
    """A traffic mode, within a sentence.

    >>> traffic("nr"), traffic("mine")
    ('replayed traffic (nr)', 'traffic mine')
    """
    return f"{TRAFFIC[react]} traffic ({react})" if react in TRAFFIC else f"traffic {react}"
