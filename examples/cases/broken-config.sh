#!/bin/sh
# Report: "With in-flight batching off, every request fails."
set -eu
port=${PORT:-8000}

# A real server takes its own flag here, such as `--batching {batching}`. The simulator is given the bug instead.
server="if [ {batching} = off ]; then bug='--fault always:error'; fi; exec loadgen sim --port $port \$bug"

loadgen sweep "localhost:$port" --grid batching=on,off --max-concurrency 8 --server-cmd "$server" \
  --out runs/broken-config || [ $? = 1 ]
