"""Typed reasons into sentences. Nothing here reads a file or decides a verdict."""
