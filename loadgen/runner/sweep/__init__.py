"""Plan a sweep, and run its cells one after another."""
