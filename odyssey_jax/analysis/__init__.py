"""Questions about the score itself: how it depends on the horizon, the rules and the parameters."""
