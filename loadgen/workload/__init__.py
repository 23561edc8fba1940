"""Decide what to send: requests from a profile, from one body, from a data file or from an earlier run."""
