"""Checking, reading and splitting data."""
