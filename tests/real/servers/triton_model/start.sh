#!/bin/sh
# Usage: start.sh VENV MODEL_REPOSITORY PORT [more tritonserver flags]
# VENV has nvidia-pytriton installed. Serves HTTP on PORT and metrics on PORT + 1, on loopback.
set -eu
py="$1/bin/python"; repo="$2"; port="$3"; shift 3
ask() { "$py" -c "import sys, sysconfig; print($1)"; }
site=$(ask 'sysconfig.get_path("purelib")')
root="$site/pytriton/tritonserver"
stub="$root/backends/python/triton_python_backend_stub"
[ -e "$stub" ] || cp "$root/python_backend_stubs/$(ask 'sysconfig.get_python_version()')/triton_python_backend_stub" "$stub"
LD_LIBRARY_PATH="$site/nvidia_pytriton.libs:$(ask 'sysconfig.get_config_var("LIBDIR")')"
# The stub's embedded Python finds the venv through PATH.
export LD_LIBRARY_PATH PATH="$(dirname "$py"):$PATH"
exec "$root/bin/tritonserver" --model-repository "$repo" --backend-directory "$root/backends" \
  --http-address 127.0.0.1 --http-port "$port" --allow-grpc false \
  --metrics-address 127.0.0.1 --metrics-port $((port + 1)) --allow-gpu-metrics false \
  --allow-sagemaker false --allow-vertex-ai false "$@"
