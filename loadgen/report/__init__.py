"""Every sentence about a run, and every page: the summary, the terminal, HTML, exports and the reproducer."""
