"""The server under test: discover it, prove it in preflight, probe it, restart it and scrape it."""
