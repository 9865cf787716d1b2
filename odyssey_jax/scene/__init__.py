"""The Scene: the facts of one drive, on the host and in float64."""
