"""One class for each wire format. It turns a request into bytes, and bytes into an answer. It does no I/O."""
