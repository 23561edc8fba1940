#!/bin/sh
# Usage: nightly.sh URL [soak flags]
# Soaks the server, and compares the night with the last one that passed. It exits as loadgen does.
set -u
runs=${RUNS:-runs}
tonight=$(date +%Y-%m-%d_%H%M%S)

loadgen soak "$@" --out "$runs/$tonight" --junit "$runs/$tonight/junit.xml" || exit
if [ -e "$runs/baseline" ]; then
  loadgen compare "$runs/baseline" "$runs/$tonight" --out "$runs/$tonight/comparison" || exit
fi
ln -sfn "$tonight" "$runs/baseline"
