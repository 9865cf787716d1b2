"""Data sets for training planners: what a driver sees, with a teacher's plan as the label."""

from odyssey_jax.dataset.perturbation import Perturbation
from odyssey_jax.dataset.reading import episode_files, read
from odyssey_jax.dataset.recording import record

__all__ = ["Perturbation", "episode_files", "read", "record"]
