"""Patterns in a run's errors that name their cause. They never change a verdict."""
