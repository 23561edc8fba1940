"""Makes a failure small: the fewest, smallest requests that still reproduce it."""
