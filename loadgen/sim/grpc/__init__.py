"""Triton's gRPC port: a front end to the same application. It needs the `grpc` extra."""
