#!/usr/bin/env bash
# Usage: lint.sh check [JOBS] | lint.sh format
# `check` needs build/ as `make lint` configures it, and reports every tool's findings before it fails.
set -euo pipefail
cd "$(dirname "$0")/.."

scripts/install.sh lint
clang_format=$(command -v clang-format-14 || command -v clang-format)
clang_tidy=$(command -v clang-tidy-14 || command -v clang-tidy)
python=(scripts/python.sh test)
mapfile -t sources < <(find include src tests examples packaging python -name '*.[ch]' | sort)

if [ "${1:?check or format}" = format ]; then
    "$clang_format" -i "${sources[@]}"
    "${python[@]}" -m ruff check -q --select I --fix
    exec "${python[@]}" -m ruff format -q
fi

# Only what the build compiles: headers are checked through it, and the preludes are fragments.
tidy() {
    # The analyzer's own default of 225,000 states a function takes three times as long.
    local depth=(-Xclang -analyzer-config -Xclang "max-nodes=${ANALYZER_NODES:-30000}")
    find src tests/c tests/fuzz packaging python -name '*.c' -print0 |
        xargs -0 -n 1 -P "$1" "$clang_tidy" -p build --quiet "${depth[@]/#/--extra-arg=}" \
            2> >(grep -v ' generated\.$' >&2)
}

failed=()
check() {
    echo "lint: $1"
    "${@:2}" || failed+=("$1")
}
check clang-format "$clang_format" --dry-run -Werror "${sources[@]}"
check layout "${python[@]}" scripts/check_layout.py
check "ruff format" "${python[@]}" -m ruff format -q --diff
check "ruff check" "${python[@]}" -m ruff check -q
check mypy "${python[@]}" -m mypy
check clang-tidy tidy "${2:-1}"
if [ ${#failed[@]} -gt 0 ]; then
    printf 'lint failed: %s\n' "${failed[@]}" >&2
    exit 1
fi
