#!/bin/sh
# Report: "Every request is valid, yet now and then a whole batch fails with a length error."
set -eu
port=${PORT:-8000}
server="loadgen sim --port $port --ttft-ms 100 --tpot-ms 0.02 --fault pair=7000+3500:batch-error"

loadgen soak "localhost:$port" --profile context-edge -c 16 --duration 2m --on-failure stop \
  --server-cmd "$server" --out runs/mixed-batch || [ $? = 1 ]
loadgen shrink runs/mixed-batch "localhost:$port" --server-cmd "$server" --out runs/mixed-batch-small
