"""Ramp, run, soak, replay and shrink: the logic that chooses the next load."""
