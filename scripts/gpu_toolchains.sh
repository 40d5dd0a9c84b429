#!/usr/bin/env bash
# Installs the vendors' compilers, disassembler and headers that the GPU tests use, none of which
# needs a GPU, under ~/.cache/taper-gpu (about 600 MB). What cannot be had is named and left out,
# and the tests that need it then skip.
set -euo pipefail

folder=${XDG_CACHE_HOME:-$HOME/.cache}/taper-gpu
cuda=${CUDA_HOME:-/usr/local/cuda}
mkdir -p "$(dirname "$folder")"
exec 9>"$folder.lock"
flock 9

packages=()
[ -e "$folder/lib/libhiprtc.so.6" ] || packages+=(hip-runtime-amd=6.3.3)
[ -e "$folder/bin/nvdisasm" ] || packages+=(cuda-nvdisasm=13)
[ -e "$cuda/include/nvrtc.h" ] || [ -e "$folder/lib/libnvrtc.so.13" ] ||
    packages+=(cuda-nvrtc-dev=13 cuda-cudart-dev_linux-64=13)
[ -e "$cuda/include/nccl.h" ] || [ -e /usr/include/nccl.h ] || [ -e "$folder/include/nccl.h" ] ||
    packages+=(nccl)
if [ ${#packages[@]} -gt 0 ]; then
    conda=$(command -v micromamba || command -v mamba || command -v conda || true)
    verb=create
    [ ! -d "$folder/conda-meta" ] || verb=install
    echo "Installing ${packages[*]} in $folder" >&2
    if [ -z "$conda" ]; then
        echo "They are left out: they come from conda-forge, which needs micromamba or conda." >&2
    elif ! "$conda" "$verb" -q -y -p "$folder" --override-channels -c conda-forge \
        "${packages[@]}" >&2; then
        echo "They are left out, since that failed." >&2
    fi
fi

# conda-forge's runtime has no headers, and installing Debian's would bring a second runtime.
if [ ! -d "$folder-headers/usr/include/hip" ]; then
    download=$(mktemp -d)
    trap 'rm -rf "$download"' EXIT
    chmod a+rwx "$download" # apt downloads as a user of its own
    if (cd "$download" && apt-get download -qq libamdhip64-dev) >&2; then
        dpkg -x "$download"/*.deb "$folder-headers.partial"
        mv "$folder-headers.partial" "$folder-headers"
    else
        echo "HIP's headers are left out: they come from Debian's libamdhip64-dev." >&2
    fi
fi
