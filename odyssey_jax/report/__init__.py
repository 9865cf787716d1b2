"""Pages, pictures and videos of scenes and results."""
