"""The one loop on which every planner is trained, and the files that it writes.

Its public names are `train` and `load` in `planners.learned`.
"""
