"""Triton Inference Server. Every backend names its inputs differently."""
