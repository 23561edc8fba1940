"""The command line: it parses the flags, runs a command and prints the result."""
