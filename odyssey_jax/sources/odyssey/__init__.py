"""The files of the official Odyssey benchmark: its scenes, its release's data, and its rollouts."""
