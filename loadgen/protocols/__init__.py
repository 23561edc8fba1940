"""One object for each wire format: a request into bytes, and bytes into tokens and an outcome. No I/O."""
