"""Decides whether a trial or a run passed, from what it recorded.

Nothing here sends a request or writes a file. A server that failed must never pass, and one that did not must never be
blamed. Where the data cannot show which it is, the verdict is "inconclusive". Start with `trial.judge`.
"""
