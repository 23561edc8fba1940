"""The parts of a reproducer: its two scripts and its bug report."""
