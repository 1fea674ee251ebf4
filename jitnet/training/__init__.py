"""Losses, optimizers, schedules, metrics, callbacks and the trainer."""
