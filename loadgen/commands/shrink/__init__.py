"""`loadgen shrink` cuts a stored failure down to a reproducer."""
