"""What the commands share: processes that take turns, the workloads, and the tables of results."""
