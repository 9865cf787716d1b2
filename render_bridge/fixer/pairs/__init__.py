"""Pairs of a rendering and its photograph, on which a refiner is trained. See docs/refiner-training.md."""
