"""Writes a failure's reproducer: repro.py, repro.sh and issue.md."""
