"""Plane geometry: NumPy on the host, JAX on the device."""
