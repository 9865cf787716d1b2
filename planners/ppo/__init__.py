"""A planner that learns from rewards alone, by proximal policy optimisation."""

from planners.ppo.planner import PPO

__all__ = ["PPO"]
