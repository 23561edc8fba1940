"""Makes a failure small: the fewest, smallest requests that still reproduce it.

Start with `reducer.py`, which lists the passes. It asks `trials.py` whether a case still fails, and changes requests
through an editor: `bodies.py` for the stored bodies of `loadgen shrink`, or `specs.py` for the requests of a hunt.
"""
