"""The httpx client with its transport, and a gRPC channel that can stand in for it."""
