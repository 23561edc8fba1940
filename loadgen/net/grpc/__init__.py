"""Triton over gRPC, behind the paths of its HTTP API. Only `opening` loads without the `grpc` extra."""
