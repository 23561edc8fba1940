#!/bin/sh
# Report: "With KV-cache reuse on, the server dies after a while."
set -eu
port=${PORT:-8000}
server="loadgen sim --port $port --tpot-ms 0.2 --fault prefix-hits=20:exit"

loadgen ramp "localhost:$port" --profile shared-prefix --server-cmd "$server" --out runs/cache-wear || [ $? = 1 ]

# History is the cause, so the whole run is the reproducer. Against a fixed server it exits 0.
loadgen replay runs/cache-wear "localhost:$port" --server-cmd "$server" --out runs/cache-wear-again || [ $? = 1 ]
loadgen replay runs/cache-wear "localhost:$port" --server-cmd "loadgen sim --port $port --tpot-ms 0.2" \
  --out runs/cache-wear-fixed
