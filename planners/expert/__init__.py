"""A rule-based planner that sees the true actors, the signals and the route's lanes.

Like NAVSIM's PDM-Closed, it rolls out a few proposals against a forecast and takes the best. On every tick,
in the ego's rear-axle frame:

1. `forecast.py` extrapolates the nearest actors for 5 s.
2. `paths.py` offers six paths: along the own lane, a little to either side, into each next lane, and round
   what stands in the way, where `passing.py` allows that.
3. `speeds.py` rolls out six speed policies along each path, with the IDM for following and stopping.
4. `planner.py` gives each of the 36 proposals a cost, with `oncoming.py` for what comes the other way.
   The first 4 s of the cheapest are the plan.
"""

from planners.expert.parameters import Costs, Style
from planners.expert.planner import Expert

__all__ = ["Costs", "Expert", "Style"]
