"""`loadgen ramp` raises the load until the server fails, and finds the exact level."""
