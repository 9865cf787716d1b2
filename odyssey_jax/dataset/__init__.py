"""Data sets for training planners: what a driver sees, with a teacher's plan as the label."""

from odyssey_jax.dataset.perturbation import Perturbation
from odyssey_jax.dataset.reading import read, shard_files
from odyssey_jax.dataset.recording import record

__all__ = ["Perturbation", "read", "record", "shard_files"]
