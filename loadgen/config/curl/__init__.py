"""Turns a pasted curl line into a URL, headers and a body."""
