"""Workloads, rivals and timing behind `jitnet bench`."""
