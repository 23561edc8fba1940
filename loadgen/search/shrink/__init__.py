"""Find the smallest case that fails the same way."""
