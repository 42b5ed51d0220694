"""Checks of a worker, its store and a process. Where possible, a check runs the real operation."""
