#!/usr/bin/env bash
# The GPU tests and the GPU benchmark, in one go: benchmarks/gpu.sh [FOLDER FOR THE REPORTS]
# On a machine with no network, first put wheels of the missing dependencies in ./wheels.
set -uo pipefail
cd "$(dirname "$0")/.." || exit
reports=${1:-runs/gpu}
mkdir -p "$reports"

if [ -d wheels ]; then
  python -m pip install --quiet --no-index --no-deps wheels/*.whl || exit
fi
status=0
export PYTHONUNBUFFERED=1
python -m pytest -n 4 tests/engine/test_gpu.py 2>&1 | tee "$reports/tests.txt" || status=1
python -m benchmarks decoding throughput 2>&1 | tee "$reports/benchmark.md" || status=1
exit "$status"
