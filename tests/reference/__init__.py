"""The benchmark's rules in float64 NumPy and shapely, one episode at a time.

This is the slow twin that the JAX simulator is compared with. It shares only the Scene type with it.
"""

from .episode import Episode, run_episode
from .scoring import score

__all__ = ["Episode", "run_episode", "score"]
