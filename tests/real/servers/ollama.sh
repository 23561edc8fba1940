#!/bin/sh
# Runs Ollama on loopback, with its files in the current folder. Usage: ollama.sh INSTALL_DIR PORT WINDOW
set -eu
export HOME="$PWD" OLLAMA_HOST="127.0.0.1:$2" OLLAMA_NO_CLOUD=1 OLLAMA_MODELS="$PWD/ollama-models"
export OLLAMA_CONTEXT_LENGTH="$3" OLLAMA_NUM_PARALLEL=2 GGML_NO_BACKTRACE=1
exec "$1/ollama/bin/ollama" serve
