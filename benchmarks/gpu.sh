#!/usr/bin/env bash
# The GPU tests, each job's defaults and the headline ratios, offline and within ten minutes. It needs build/gpu, which
# `python -m benchmarks.gpu_bundle DATA` makes. Further arguments go to `python -m benchmarks`.
#
#     bash benchmarks/gpu.sh --out RESULTS
set -euo pipefail
cd "$(dirname "$0")/.."

packages=$(mktemp -d)
python3 -m pip install --quiet --no-index --no-deps --no-compile --target "$packages" build/gpu/wheels/*.whl
export PYTHONPATH="$PWD:$packages" HF_HUB_OFFLINE=1 PYTHONUNBUFFERED=1
export USE_HUB_KERNELS=0  # the stock side would otherwise try to fetch some
exec python3 -m benchmarks gpu --data build/gpu/data --minutes 9 "$@"
