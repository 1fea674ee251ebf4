"""The passes that take a graph of primitives to a plan. `compilation` runs them in order."""
