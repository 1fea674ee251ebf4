"""Tables: reading them, working out what their columns are, and turning those into numbers."""
