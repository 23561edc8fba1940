"""The options, and how the command line, a curl line and a stored run become settings."""
