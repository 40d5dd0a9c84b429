#!/usr/bin/env bash
# Usage: executorch.sh ARGUMENT...
# Runs the tests' Python with ExecuTorch added. It is installed apart and without its dependencies,
# which would replace torch and bring tools that lowering does not use.
set -euo pipefail

python=("$(dirname "$0")/python.sh" test)
packages=(executorch==1.4.1 flatbuffers==26.12.11 pandas==3.1.2 python-dateutil==4.0.0
    PyYAML==6.0.5 ruamel.yaml==0.19.1 six==1.17.0 tabulate==0.10.0)
pins=$({ "${python[@]}" --version && echo "${packages[*]}"; } | sha256sum | cut -c 1-12)
home=${XDG_CACHE_HOME:-$HOME/.cache}/taper-python/executorch-$pins

if [ ! -d "$home" ]; then
    echo "Installing ExecuTorch in $home" >&2
    rm -rf "$home.partial"
    "${python[@]}" -m pip install -q --root-user-action ignore --no-deps --target "$home.partial" \
        "${packages[@]}" >&2
    mv "$home.partial" "$home"
fi
PYTHONPATH=$home${PYTHONPATH:+:$PYTHONPATH} exec "${python[@]}" "$@"
