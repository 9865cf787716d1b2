"""From a Scene to the tables of a World, on the host and in float64. Each table has its natural size."""
