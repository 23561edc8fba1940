"""`loadgen hunt` sends random mixes of request features, and shrinks each failure that it meets."""
