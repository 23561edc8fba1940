"""Is this answer right? One small function each."""
