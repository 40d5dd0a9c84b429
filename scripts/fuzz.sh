#!/usr/bin/env bash
# Usage: fuzz.sh [TARGET...]
# Runs each target of tests/fuzz for $SECONDS_EACH (600), $JOBS at a time, under ASan and UBSan. The
# corpus grows in build/fuzz/corpus, and an input that finds a fault goes to build/fuzz/findings.
set -euo pipefail
cd "$(dirname "$0")/.."

all=(archive graph sizes pickle numpy safetensors checkpoint tuning picture)
[ $# -gt 0 ] || set -- "${all[@]}"
home=build/fuzz
export TAPER_CACHE=$PWD/$home/cache UBSAN_OPTIONS=print_stacktrace=1
# A file may ask for much memory. That must be an error, and not the end of the run.
export ASAN_OPTIONS=allocator_may_return_null=1:max_allocation_size_mb=256

scripts/install.sh build test fuzz
CC=clang cmake -S . -B $home --log-level=WARNING -DTAPER_TESTS=ON \
    -DTAPER_SANITIZE=address,undefined,fuzzer-no-link
cmake --build $home -j "${JOBS:-1}" --target fuzz fuzz_seeds

if [ ! -e $home/corpus/seeded ]; then
    mkdir -p "${all[@]/#/$home/corpus/}" $home/findings
    $home/fuzz_seeds $home/corpus
    PYTHONPATH=tests/python scripts/python.sh test tests/fuzz/seeds.py $home/corpus
    touch $home/corpus/seeded
fi

fuzz() {
    local log=$home/$1.log longest=4096 status=0
    [[ $1 != archive && $1 != checkpoint ]] || longest=32768
    TAPER_FUZZ_TARGET=$1 $home/fuzz "$home/corpus/$1" "tests/fuzz/corpus/$1" -max_len=$longest \
        -max_total_time="${SECONDS_EACH:-600}" -entropic=0 -timeout=25 -malloc_limit_mb=100000 \
        -rss_limit_mb=4096 -artifact_prefix="$home/findings/$1-" >"$log" 2>&1 || status=1
    echo "$1: $(grep -E '^(Done|SUMMARY)' "$log" | head -n 1) ($log)"
    return $status
}
export home
export -f fuzz
printf '%s\n' "$@" | xargs -P "${JOBS:-1}" -I {} bash -c 'fuzz {}'
