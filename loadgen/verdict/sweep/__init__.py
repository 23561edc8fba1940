"""From the ramps of a sweep to its cells, their ranks and their laws."""
