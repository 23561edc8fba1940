"""`loadgen compare` ranks stored runs, and says whether a later one is worse."""
