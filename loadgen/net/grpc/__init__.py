"""Triton over gRPC, behind the paths of its HTTP API. Only `opening` can be imported without the `grpc` extra."""
