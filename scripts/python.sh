#!/usr/bin/env bash
# Usage: python.sh test|bench ARGUMENT...
# Runs Python with the packages of requirements-test.txt or requirements-bench.txt, installing them
# on first use. TAPER_PYTHON names an interpreter to use as it is instead.
set -euo pipefail

scripts=$(cd "$(dirname "$0")" && pwd)
requirements=$scripts/requirements-${1:?test or bench}.txt
shift
[ -z "${TAPER_PYTHON:-}" ] || exec "$TAPER_PYTHON" "$@"

# Checkouts share an environment for as long as their pins agree.
pins=$(cat "$scripts"/requirements-*.txt | sha256sum | cut -c 1-12)
home=${XDG_CACHE_HOME:-$HOME/.cache}/taper-python/$pins
python=$home/bin/python
installed=$home/$(basename "$requirements").installed

create() {
    rm -rf "$home"
    local conda torchvision
    torchvision=$(sed -n 's/^torchvision==//p' "$scripts/requirements-test.txt")
    conda=$(command -v micromamba mamba conda | head -n 1) || true
    if [ -n "$conda" ]; then
        # conda-forge has a small CPU build of torch; PyPI's brings several GB of CUDA libraries.
        "$conda" create -y -q -p "$home" --override-channels -c conda-forge \
            python=3.11 pip "torchvision=$torchvision=cpu*"
    else
        "$scripts/install.sh" venv
        if ! python3 -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
            echo "The tests need Python 3.11 or later as python3, or micromamba, mamba or conda."
            exit 1
        fi
        python3 -m venv "$home"
    fi
    touch "$home/created"
}

if [ ! -e "$installed" ]; then
    mkdir -p "$(dirname "$home")"
    (
        flock 9
        echo "Installing Python packages in $home"
        [ -e "$home/created" ] || create
        "$python" -m pip install -q --root-user-action ignore -r "$requirements"
        touch "$installed"
    ) 9>"$home.lock" >&2
fi
exec "$python" "$@"
