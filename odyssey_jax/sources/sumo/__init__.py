"""Scenes from Eclipse SUMO: a user's own runs, and runs that we start in made-up towns or real cities."""
