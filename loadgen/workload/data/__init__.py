"""Traces, data sets and prompt files, read as a stream."""
