"""A hunt on a real server: what it sends with, what it writes down, and what it starts from."""
