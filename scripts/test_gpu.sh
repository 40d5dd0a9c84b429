#!/usr/bin/env bash
# The whole of the GPU tests, for `make test-gpu`. See docs/gpu.md.
set -euo pipefail
cd "$(dirname "$0")/.."

jobs=${JOBS:-1}
python=(scripts/python.sh test)
pytest=("${python[@]}" -m pytest -q -n "$jobs" --dist worksteal)
# PoCL's variables are those of tests/python/gpus.py.
export TAPER_CACHE=$PWD/build/test-cache OMP_NUM_THREADS=1 POCL_CACHE_DIR=$PWD/build/pocl-cache \
    POCL_WORK_GROUP_SPECIALIZATION=0

build/test_stand_in
build/test_gpu_host
TAPER_SEEDS=${TAPER_SEEDS:-0-11} build/test_gpu_kernels
TAPER_SEEDS=${TAPER_SEEDS:-0-29} build/test_gpu_attention
"${pytest[@]}" --full tests/python/test_gpu_*.py
for target in opencl sm_90 gfx942; do
    TAPER_TEST_TARGET=$target "${pytest[@]}" \
        tests/python/test_{operators,dynamic_shapes,subgraphs,recurrent,mutation,quantized}.py
done
PYTHONPATH=tests/python "${python[@]}" -m conformance --target opencl --samples 1 --jobs "$jobs"
"${python[@]}" build/gpu-check/check.py --device opencl --small --jobs "$jobs" --limit 1800 \
    --output build/gpu-check-results
