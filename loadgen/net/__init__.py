"""Moves bytes to and from the server: an HTTP transport, and a gRPC channel that can take its place."""
