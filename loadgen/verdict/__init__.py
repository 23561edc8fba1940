"""Pure functions from a fold to a verdict. Never pass a server that failed; never blame one that did not."""
