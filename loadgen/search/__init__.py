"""Logic over a bench: which trial to run next, and what the results show. It needs no socket to be tested."""
