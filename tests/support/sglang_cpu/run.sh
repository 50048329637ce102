#!/bin/bash
# usage: run.sh VENV/bin/python -m imgx expand --engine sglang ...
# Runs a command in which SGLang, DSpark included, works on a CPU. The models must be downloaded already.
set -euo pipefail
here=$(dirname "$(readlink -f "$0")")
export PYTHONPATH=$here:$here/../../..
export SGLANG_USE_CPU_ENGINE=1 SGLANG_HOST_IP=127.0.0.1 HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo
export TORCHDYNAMO_DISABLE=1 OMP_NUM_THREADS=${OMP_NUM_THREADS:-1} TRITON_INTERPRET=1 HF_HUB_OFFLINE=1
unset PYTHONDONTWRITEBYTECODE
# A network namespace with only loopback in it, because SGLang's search for a free port binds the wildcard address.
exec unshare -rn bash -c 'ip link set lo up; exec "$@"' - "$@"
