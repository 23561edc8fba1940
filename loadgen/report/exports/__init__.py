"""A summary for other programs. Foreign text stays text in each format."""
