"""`loadgen sweep` repeats a ramp over a grid of lengths and server configurations."""
