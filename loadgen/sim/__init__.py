"""A simulated inference server with faults to plant. It shares nothing with the client."""
