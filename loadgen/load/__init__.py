"""Sends a trial's requests, in a closed or an open loop, and makes a record of each."""
