"""NAVSIM agents and nuPlan planners, which run in their own Python environment."""
