"""Each feature through each interface, at two sizes."""
