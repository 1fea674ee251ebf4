"""Layers. Each knows its shapes, its parameters and the kernels it calls."""
