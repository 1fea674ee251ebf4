"""Training on a table: its split, its default network, the baselines and their blend."""
