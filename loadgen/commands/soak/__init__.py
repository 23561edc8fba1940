"""`loadgen soak` holds a load for hours, and watches for outages and decay."""
