"""Batches of episodes on a device: kept programs, the bank of scenes, the Pool and its Policy."""
