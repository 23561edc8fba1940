#!/bin/sh
# Report: "64 parallel copies of one request with an 8k-token prompt kill Triton."
set -eu
port=${PORT:-8000}
url=localhost:$port/v2/models/ensemble/generate
server="loadgen sim --port $port --fault tokens=50000:exit"

# The reporter's own body, which loadgen sends unchanged.
printf '{"text_input": "%s", "max_tokens": 16}' "$(yes word | head -n 8000 | tr '\n' ' ')" > body.json

loadgen ramp "$url" --body body.json --server-cmd "$server" --out runs/token-budget || [ $? = 1 ]
loadgen shrink runs/token-budget "$url" --server-cmd "$server" --out runs/token-budget-small
