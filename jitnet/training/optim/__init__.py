"""Optimizers and schedules, and their calls in a plan."""
