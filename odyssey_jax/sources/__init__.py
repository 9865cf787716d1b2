"""Readers and generators that make Scenes."""
