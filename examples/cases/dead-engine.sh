#!/bin/sh
# Report: "At some point every request starts to fail, although the server stays up."
set -eu
port=${PORT:-8000}
server="loadgen sim --port $port --fault param=presence_penalty:dead"

loadgen ramp "localhost:$port" --profile sampling-mix --server-cmd "$server" --out runs/dead-engine || [ $? = 1 ]
loadgen shrink runs/dead-engine "localhost:$port" --server-cmd "$server" --out runs/dead-engine-small
