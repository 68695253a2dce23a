"""The scheduler of one process."""
