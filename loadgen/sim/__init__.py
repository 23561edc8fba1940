"""A simulated inference server with bugs to plant. It shares nothing with the client."""
