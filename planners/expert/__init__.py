"""A rule-based planner that sees the true actors, the signals and the route's lanes."""

from planners.expert.parameters import Costs, Style
from planners.expert.planner import Expert

__all__ = ["Costs", "Expert", "Style"]
