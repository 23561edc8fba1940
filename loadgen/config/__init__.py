"""Declares the options, and turns flags, a curl line or a stored run into settings."""
