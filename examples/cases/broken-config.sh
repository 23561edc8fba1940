#!/bin/sh
# Report: "With in-flight batching off, every request fails."
set -eu
port=${PORT:-8000}

loadgen ramp "localhost:$port" --max-concurrency 8 --server-cmd "loadgen sim --port $port" --out runs/batching-on
loadgen ramp "localhost:$port" --max-concurrency 8 --server-cmd "loadgen sim --port $port --fault always:error" \
  --out runs/batching-off || [ $? = 1 ]
loadgen compare runs/batching-on runs/batching-off --out runs/broken-config || [ $? = 1 ]
