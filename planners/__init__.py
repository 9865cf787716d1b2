"""Reference planners. The simulator finds them through entry points."""
