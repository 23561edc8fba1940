"""Profiles, files and prompts become requests. No network."""
