"""Decides whether an answer is right.

A check is a plain function of what was expected and of the reply. It returns what it saw, or None if the answer looks
fine. To add one, write the function in content.py and list it in table.py, under CHECKS and WORDING.

A repro.py includes the source of the check that found its bug. So reply.py, content.py and drift.py must run on
Python 3.8 with the standard library, apart from jsonschema.
"""
