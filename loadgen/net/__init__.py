"""URLs, and the httpx client with its transport."""
