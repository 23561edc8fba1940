"""Usage: python find_limit.py URL. Finds where a server breaks, and makes a reproducer if it does."""

import sys

import loadgen

url = sys.argv[1]
ramp = loadgen.ramp(url, profile="short", max_concurrency=64)
print(ramp.message)
if ramp.verdict == "failed":
    small = loadgen.shrink(ramp.run_dir, url)
    print(small.message, f"See {small.run_dir}.")
sys.exit(ramp.exit_code)
