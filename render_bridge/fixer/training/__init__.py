"""Fine-tune Fixer, or train a small refiner, on pairs (appendix B.2). See docs/refiner-training.md."""
