"""A run's files on disk, and the statistics that are computed from them."""
