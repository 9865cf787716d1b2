"""Closed-loop evaluation of driving planners over long routes, in pure JAX."""
