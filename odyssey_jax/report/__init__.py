"""Tables and pictures of scenes and results."""
