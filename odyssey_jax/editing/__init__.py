"""Changed copies of a scene: actors added, removed and moved, and ready hazards."""
