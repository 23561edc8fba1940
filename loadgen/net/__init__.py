"""The HTTP transport, and a gRPC channel that can stand in for it."""
