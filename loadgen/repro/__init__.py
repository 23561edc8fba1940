"""Writes the files that let anyone reproduce a failure: repro.py, repro.sh and issue.md. Start at files.py."""
