#!/bin/bash
# Set up, then run the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
# SGLang's CPU environment is installed alongside, where its network namespace is allowed.
if [ ! -e .venv-sglang/complete ] && [ "$(uname -sm)" = "Linux x86_64" ] && unshare -rn ip link set lo up; then
  (bash tests/support/sglang_cpu/install.sh .venv-sglang && touch .venv-sglang/complete) &
fi
extras='[test]' . scripts/setup.sh
[ -z "${!:-}" ] || wait $!
OMP_NUM_THREADS=1 pytest -q -n auto --maxprocesses 4 --dist worksteal "$@"
