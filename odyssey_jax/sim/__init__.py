"""What moves in one tick: the ego, its controller, the section clocks and the traffic."""
