"""Cameras for odyssey-jax: Gaussian splatting and Fixer, fed from the JAX world over DLPack.

Names load on first use, so that the command line starts without torch.
"""
