"""The device types: a fixed World, an evolving State, and what planners and traffic see of them."""
