"""The functional core put together: prepare, reset, step, rollout and score."""
