"""OpenScene, the form in which NAVSIM has nuPlan: logs at 2 Hz, splits and synthetic scenes."""
