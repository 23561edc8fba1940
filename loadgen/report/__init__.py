"""Turns a run into its summary, and shows results.

`summary` and `summarizer` fill in summary.json. `command` builds a `document` from that summary.
`terminal`, `html`, `exports` and `notify` each render a document, and know no command.
"""
