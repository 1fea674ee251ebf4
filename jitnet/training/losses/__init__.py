"""Losses, and the end of a plan at which an output meets its targets."""
