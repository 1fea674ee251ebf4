"""Models that are written in plain Python, once for each engine, with the same keys for their weights."""
