"""Discover, probe, start, restart and scrape the server under test."""
