"""The things that a hunt varies. Each is one small definition, which can be laid on a request and taken away again."""
