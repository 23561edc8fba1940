"""How a sweep is told."""
