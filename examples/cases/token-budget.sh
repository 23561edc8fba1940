#!/bin/sh
# Report: "64 parallel requests with an 8k-token prompt kill Triton."
set -eu
port=${PORT:-8000}
url=localhost:$port/v2/models/ensemble/generate
server="loadgen sim --port $port --ttft-ms 200 --fault tokens=56000:exit"

# Is it the number of requests, or their size? Find the limit at three lengths.
loadgen sweep "$url" --grid input-tokens=8000,4000,2000 --output-tokens 16 --server-cmd "$server" \
  --out runs/token-budget
loadgen shrink runs/token-budget/cells/001 "$url" --server-cmd "$server" --out runs/token-budget-small
