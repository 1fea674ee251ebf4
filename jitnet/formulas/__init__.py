"""Scalar maths, written once for every precision and back end."""
